//! Brings each pool to the size that is planned for it, in the background.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use space_core::{Survey, lock};
use tokio::sync::watch;

use super::{Member, PoolConfig, PoolState, Pools, Recipe};
use crate::tasks::processors;

/// How often demand is looked at when nothing happens.
const TICK: Duration = Duration::from_secs(2);

async fn run(pools: Weak<Pools>, mut changed: watch::Receiver<()>, mut usage: watch::Receiver<()>) {
    while let Some(pools) = pools.upgrade() {
        let Ok(delay) = pools.tasks.while_open(async { Ok(pools.restock()) }).await else { return };
        pools.planned.notify_waiters();
        // Under a memory budget, pools get what the sandboxes leave.
        let follows_usage = pools.capacity.has_memory_budget();
        drop(pools);
        tokio::select! {
            _ = changed.changed() => {}
            _ = usage.changed(), if follows_usage => {}
            () = tokio::time::sleep(delay) => {}
        }
    }
}

impl Pools {
    /// Starts the keeper. `usage` changes with the memory that sandboxes take.
    pub(crate) fn start_keeper(self: &Arc<Self>, usage: watch::Receiver<()>) {
        tokio::spawn(run(Arc::downgrade(self), self.changed.subscribe(), usage));
    }

    /// Starts and ends members, and says how soon to do so again.
    fn restock(self: &Arc<Self>) -> Duration {
        if self.is_empty() {
            return Duration::MAX;
        }
        self.read_recipes();
        self.plan();

        let mut pools = lock(&self.pools);
        // Half of the processors stay free for sandboxes.
        while pools.values().map(|it| it.making as usize).sum::<usize>() < processors().div_ceil(2)
        {
            let has = |pool: &PoolState| pool.ready() + pool.making;
            let short = pools.iter_mut().filter(|(_, it)| has(it) < it.target && it.may_retry());
            let Some((id, pool)) = short.min_by_key(|(_, it)| (it.delay(), has(it))) else { break };
            match pool.delay() {
                Duration::ZERO => pool.making += 1,
                delay => return delay,
            }
            self.tasks.spawn(self.clone().refill(id.clone(), pool.config.clone()));
        }
        TICK
    }

    /// Gives each pool its target, and ends the members that it should not have.
    fn plan(&self) {
        let budget = self.capacity.room_for_pools();
        let share = &self.capacity.share;
        let mut pools = lock(&self.pools);
        let stocks =
            pools.iter().map(|(id, pool)| pool.stock(|count| share.pool_share(Some(id), count)));
        let survey = Survey::new(stocks.collect(), budget);
        let mut surplus = Vec::new();
        for (pool, target) in pools.values_mut().zip(survey.fit(&self.planner.plan(&survey))) {
            pool.target = target;
            pool.is_planned = pool.recipe.is_some();
            surplus.extend(pool.take_surplus());
        }
        if !surplus.is_empty() {
            self.tasks.spawn(Member::stop_all(surplus));
        }
    }

    /// Recomputes the recipe of each pool whose template may have changed.
    pub(super) fn read_recipes(&self) {
        let mut pools = lock(&self.pools);
        for pool in pools.values_mut().filter(|it| it.recipe.is_none() && it.may_retry()) {
            let PoolConfig { namespace, template, sizes, .. } = &pool.config;
            let template = self.templates.library.get(namespace, template);
            let recipe = template.and_then(|it| Recipe::of(&self.templates, &it, *sizes));
            pool.recipe = pool.note_attempt(recipe);
            pool.resources = pool.recipe.map_or(pool.resources, |recipe| recipe.resources);
        }
    }

    async fn refill(self: Arc<Self>, id: String, config: PoolConfig) {
        let made = Member::make(&self.templates, &config, Default::default()).await;
        if let Some(pool) = lock(&self.pools).get_mut(&id) {
            pool.making = pool.making.saturating_sub(1);
            pool.note_attempt(made).into_iter().for_each(|member| pool.add(member));
        }
        self.replan();
    }
}
