//! Which warm pools there are, and the claim of a member.

pub(super) mod keeper;
mod member;
mod orders;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use space_core::{Digest, Document, Error, Name, Pool, Resources, Result, Volume, lock};
use tokio::sync::{Notify, watch};

pub(super) use self::member::Member;
use self::member::Recipe;
use super::{Caller, Engine};
use crate::{PoolInfo, settings::Sizes, stored, template};

pub(super) const KIND: &str = "pool";
/// How many claims of each pool are remembered.
const CLAIMS: usize = 1024;

/// What is stored of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Order {
    namespace: Name,
    template: Name,
    /// As they were given, so that the pool follows a template that is rebuilt at another size.
    sizes: Sizes,
    size: u32,
    max: u32,
    warm: Option<String>,
}

#[derive(Debug)]
struct Rack {
    order: Order,
    generation: u64,
    /// `None` until the template has been read, and again whenever it may have changed.
    recipe: Option<Recipe>,
    /// Of the last recipe.
    resources: Resources,
    /// Whether `target` follows from this order.
    is_planned: bool,
    /// The oldest first. Some may be dead or out of date, until the keeper has looked.
    members: VecDeque<Member>,
    target: u32,
    making: u32,
    made: u64,
    refill: Duration,
    claims: VecDeque<Instant>,
    hits: u64,
    misses: u64,
    failure: Option<(Instant, Error)>,
}

impl Rack {
    fn new(order: Order, generation: u64) -> Self {
        Self {
            order,
            generation,
            recipe: None,
            resources: Resources::default(),
            is_planned: false,
            members: VecDeque::new(),
            target: 0,
            making: 0,
            made: 0,
            refill: Duration::ZERO,
            claims: VecDeque::new(),
            hits: 0,
            misses: 0,
            failure: None,
        }
    }

    fn is_of(&self, namespace: &Name, template: &str) -> bool {
        self.order.namespace == *namespace && self.order.template.as_str() == template
    }

    fn ready(&self) -> u32 {
        let fits = |member: &&Member| self.recipe.is_some_and(|it| member.fits(it, &self.order));
        self.members.iter().filter(fits).count().try_into().unwrap_or(u32::MAX)
    }

    fn describe(&self) -> PoolInfo {
        let Order { template, size, max, warm, .. } = self.order.clone();
        PoolInfo {
            template: template.to_string(),
            resources: self.resources,
            size,
            max,
            warm,
            target: self.target,
            ready: self.ready(),
            hits: self.hits,
            misses: self.misses,
            failure: self.failure.clone().map(|(_, error)| error),
        }
    }
}

#[derive(Debug)]
pub(super) struct Pools {
    /// By the ids of their documents.
    racks: Mutex<BTreeMap<String, Rack>>,
    planner: Arc<dyn Pool>,
    /// Held while pools are stored.
    turn: tokio::sync::Mutex<()>,
    /// Wakes the keeper.
    work: watch::Sender<()>,
    /// Told whenever the keeper has looked.
    looked: Notify,
}

impl Pools {
    pub(super) fn new(planner: Arc<dyn Pool>) -> Self {
        let (racks, turn, work, looked) = Default::default();
        Self { racks, planner, turn, work, looked }
    }

    /// The members of a pool that is removed end as they are dropped.
    pub(super) fn absorb(&self, document: &Document) -> Result<()> {
        let (Document { id, generation, .. }, mut racks) = (document, lock(&self.racks));
        if let Some(order) = stored::content::<Order>(document)? {
            let rack = racks.entry(id.clone()).or_insert_with(|| Rack::new(order.clone(), 0));
            (rack.order, rack.generation, rack.is_planned) = (order, *generation, false);
            (rack.recipe, rack.failure) = (None, None);
        } else {
            racks.remove(id);
        }
        self.nudge();
        Ok(())
    }

    /// The namespace and template of each pool that has a member ready.
    #[cfg(feature = "cluster")]
    pub(super) fn stocked(&self) -> Vec<(Name, Name)> {
        let racks = lock(&self.racks);
        let stocked = racks.values().filter(|rack| rack.ready() > 0);
        stocked.map(|rack| (rack.order.namespace.clone(), rack.order.template.clone())).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.racks).is_empty()
    }

    /// Has the keeper look at the pools again.
    pub(super) fn nudge(&self) {
        self.work.send_replace(());
    }

    /// The booted templates that members are made from.
    pub(super) fn volumes(&self) -> Result<Vec<Volume>> {
        let keys = |rack: &Rack| -> Vec<Digest> {
            let recipes = rack.members.iter().map(|member| member.recipe).chain(rack.recipe);
            recipes.map(|recipe| recipe.key).collect()
        };
        lock(&self.racks).values().flat_map(keys).map(template::volume).collect()
    }

    /// Ends every member. Nothing may be making one.
    pub(super) async fn empty(&self) {
        let members: Vec<_> =
            lock(&self.racks).values_mut().flat_map(|rack| rack.members.drain(..)).collect();
        Member::dismiss(members).await;
    }
}

/// A member on its way to a sandbox. If it does not get there, it goes back to its pool.
pub(super) struct Claim {
    engine: Arc<Engine>,
    rack: String,
    member: Option<Member>,
}

impl Claim {
    pub(super) fn member(&self) -> Option<&Member> {
        self.member.as_ref()
    }

    pub(super) fn take(mut self) -> Option<Member> {
        self.member.take()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let pools = &self.engine.pools;
        if let Some(member) = self.member.take()
            && let Some(rack) = lock(&pools.racks).get_mut(&self.rack)
        {
            rack.members.push_front(member);
            rack.hits = rack.hits.saturating_sub(1);
        }
        pools.nudge();
    }
}

impl Caller {
    /// Takes a member that was made from exactly this `template`, if it has a pool of this size.
    pub(super) fn claim(&self, template: &template::Record, sizes: Sizes) -> Result<Option<Claim>> {
        let mut racks = lock(&self.pools.racks);
        let wanted = template.resources(sizes)?;
        let is_wanted = |rack: &Rack| {
            rack.is_of(&self.namespace, template.name())
                && template.resources(rack.order.sizes).is_ok_and(|it| it == wanted)
        };
        // A rebuild at another size can leave two pools alike.
        let alike = racks.iter_mut().filter(|(_, rack)| is_wanted(rack));
        let Some((id, rack)) = alike.max_by_key(|(_, rack)| rack.ready()) else {
            return Ok(None);
        };
        let recipe = Recipe::of(self, template, sizes)?;
        rack.recipe = rack.recipe.filter(|it| *it == recipe);
        let first = rack.members.iter().position(|member| member.fits(recipe, &rack.order));
        let member = first.and_then(|index| rack.members.remove(index));
        *if member.is_some() { &mut rack.hits } else { &mut rack.misses } += 1;
        rack.claims.push_back(Instant::now());
        rack.claims.drain(..rack.claims.len().saturating_sub(CLAIMS));
        Ok(Some(Claim { engine: self.engine.clone(), rack: id.clone(), member }))
    }
}

impl Engine {
    /// Has the pools of a template follow its latest build.
    pub(crate) fn renew_pools(&self, namespace: &Name, template: &str) {
        let mut racks = lock(&self.pools.racks);
        for rack in racks.values_mut().filter(|rack| rack.is_of(namespace, template)) {
            (rack.recipe, rack.failure) = (None, None);
        }
        self.pools.nudge();
    }

    /// This host's part of a `count` of members of the pool `id`. With no id, the largest part.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    fn share(&self, id: Option<&str>, count: u32) -> u32 {
        #[cfg(feature = "cluster")]
        if let Some((_, node)) = self.node() {
            return node.share(id, count);
        }
        count
    }
}
