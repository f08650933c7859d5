//! Brings each pool to the size that is planned for it, in the background.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use space_core::{ErrorKind, Result, Stock, Survey, lock};
use tokio::sync::watch;

use super::{Member, Order, Rack, Recipe};
use crate::engine::{Caller, Engine};

/// A refill waits this long after a claim, which leaves the processors to that sandbox's first command.
const QUIET: Duration = Duration::from_millis(100);
/// How often demand is looked at when nothing happens.
const TICK: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);

pub(in crate::engine) fn start(engine: &Arc<Engine>) {
    tokio::spawn(run(Arc::downgrade(engine), engine.pools.work.subscribe()));
}

async fn run(engine: Weak<Engine>, mut work: watch::Receiver<()>) {
    loop {
        let Some(engine) = engine.upgrade() else { return };
        let Ok(rest) = engine.while_open(async { Ok(engine.restock()) }).await else {
            return;
        };
        engine.pools.looked.notify_waiters();
        drop(engine);
        let _ = tokio::time::timeout(rest, work.changed()).await;
    }
}

impl Rack {
    fn survey(&self, share: impl Fn(u32) -> u32) -> Stock {
        let Order { namespace, template, size, max, .. } = &self.order;
        let mut stock = match self.recipe {
            Some(recipe) => Stock::new(recipe.resources, share(*size), share(*max)),
            None => Stock::new(Default::default(), 0, 0),
        };
        (stock.namespace, stock.template) = (namespace.to_string(), template.to_string());
        stock.claims = self.claims.iter().map(Instant::elapsed).collect();
        stock.refill = self.refill;
        stock
    }

    /// Takes out the members that are dead, out of date or too many. Without a recipe none can be judged.
    fn cull(&mut self) -> Vec<Member> {
        let Some(recipe) = self.recipe else { return Vec::new() };
        let (mut good, mut spare): (Vec<_>, Vec<_>) =
            self.members.drain(..).partition(|member| member.fits(recipe, &self.order));
        spare.extend(good.drain(good.len().min(self.target as usize)..));
        self.members = good.into();
        spare
    }

    fn may_retry(&self) -> bool {
        self.failure.as_ref().is_none_or(|(time, _)| time.elapsed() >= RETRY)
    }

    /// How long a new member must wait. Claims that never pause do not keep a pool from refilling.
    fn delay(&self) -> Duration {
        match self.claims.back() {
            Some(claim) if 2 * self.ready() >= self.target => QUIET.saturating_sub(claim.elapsed()),
            _ => {
                let recent = self.claims.iter().rev().take_while(|it| it.elapsed() < 2 * QUIET);
                recent.last().map_or(Duration::ZERO, |first| QUIET.saturating_sub(first.elapsed()))
            }
        }
    }
}

impl Engine {
    /// Starts and ends members, and says how soon to look again.
    fn restock(self: &Arc<Self>) -> Duration {
        if self.pools.is_empty() {
            return Duration::MAX;
        }
        self.read_recipes();
        let budget = self.room_for_pools();
        let mut racks = lock(&self.pools.racks);
        let stocks =
            racks.iter().map(|(id, rack)| rack.survey(|count| self.share(Some(id), count)));
        let survey = Survey::new(stocks.collect(), budget);
        let mut spare = Vec::new();
        for (rack, target) in racks.values_mut().zip(survey.fit(&self.pools.planner.plan(&survey)))
        {
            (rack.target, rack.is_planned) = (target, rack.recipe.is_some());
            spare.extend(rack.cull());
        }
        if !spare.is_empty() {
            self.tasks.spawn(Member::dismiss(spare));
        }

        // Half of the processors stay free for sandboxes.
        let at_once =
            std::thread::available_parallelism().map_or(1, |count| count.get().div_ceil(2));
        while (racks.values().map(|rack| rack.making as usize).sum::<usize>()) < at_once {
            let has = |rack: &Rack| rack.ready() + rack.making;
            let short = racks.iter_mut().filter(|(_, it)| has(it) < it.target && it.may_retry());
            let Some((id, rack)) = short.min_by_key(|(_, rack)| (rack.delay(), has(rack))) else {
                break;
            };
            match rack.delay() {
                Duration::ZERO => rack.making += 1,
                delay => return delay,
            }
            self.tasks.spawn(self.on_behalf_of(&rack.order).refill(id.clone(), rack.order.clone()));
        }
        TICK
    }

    fn on_behalf_of(self: &Arc<Self>, order: &Order) -> Caller {
        Caller { namespace: order.namespace.clone(), ..Caller::owner(self.clone()) }
    }

    pub(super) fn read_recipes(self: &Arc<Self>) {
        let mut racks = lock(&self.pools.racks);
        for rack in racks.values_mut().filter(|rack| rack.recipe.is_none() && rack.may_retry()) {
            let template = self.on_behalf_of(&rack.order).template_record(&rack.order.template);
            let recipe =
                template.and_then(|template| Recipe::of(self, &template, rack.order.sizes));
            rack.recipe = rack.note(recipe);
            rack.resources = rack.recipe.map_or(rack.resources, |recipe| recipe.resources);
        }
    }
}

impl Rack {
    /// Keeps the error, if that is what came of an attempt to fill it.
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let error = outcome.as_ref().err().filter(|error| error.kind() != ErrorKind::Interrupted);
        if let Some(error) = error {
            tracing::warn!(%error, template = %self.order.template, "a pool cannot be filled");
        }
        self.failure = outcome.as_ref().err().map(|error| (Instant::now(), error.clone()));
        outcome.ok()
    }

    pub(super) fn add(&mut self, member: Member) {
        self.recipe = self.recipe.filter(|recipe| *recipe == member.recipe);
        (self.refill, self.made) = (member.took + QUIET, self.made + 1);
        self.members.push_back(member);
    }
}

impl Caller {
    async fn refill(self, id: String, order: Order) {
        let made = Member::make(&self, &order).await;
        if let Some(rack) = lock(&self.pools.racks).get_mut(&id) {
            rack.making -= 1;
            rack.note(made).into_iter().for_each(|member| rack.add(member));
        }
        self.pools.nudge();
    }
}
