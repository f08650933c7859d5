//! Warm pools: VMs of a template that are restored, warmed and paused, for new sandboxes to claim.

mod demand;
mod keeper;
mod member;
mod operations;
mod state;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

pub use demand::ByDemand;
use space_api::settings::Sizes;
use space_core::{Document, Name, Pool, Result, Volume, lock};
use tokio::sync::{Notify, watch};

pub(crate) use self::member::Member;
use self::{
    member::Recipe,
    state::{PoolConfig, PoolState},
};
use crate::{
    capacity::Capacity,
    documents::{Documents, Subscriber},
    stored,
    tasks::{KeyedLock, Tasks},
    templates::{self, TemplateRecord, Templates},
    volumes::template_volume,
};

const KIND: &str = "pool";

/// The warm pools of every namespace.
#[derive(Debug)]
pub struct Pools {
    /// By the ids of their documents.
    pools: Mutex<BTreeMap<String, PoolState>>,
    planner: Arc<dyn Pool>,
    /// Held from the check of a namespace's quota until its new pool is stored.
    setting: KeyedLock<Name>,
    /// Held while pools are stored or removed.
    storing: tokio::sync::Mutex<()>,
    /// Wakes the keeper.
    changed: watch::Sender<()>,
    /// Notified after each round of the keeper.
    planned: Notify,
    templates: Arc<Templates>,
    capacity: Arc<Capacity>,
    documents: Arc<Documents>,
    tasks: Arc<Tasks>,
}

impl Subscriber for Pools {
    /// The members of a pool that is removed end as they are dropped.
    fn apply(&self, document: &Document) -> Result<()> {
        let Document { kind, id, generation, .. } = document;
        let mut pools = lock(&self.pools);
        if kind == templates::KIND {
            let (namespace, template) = stored::names(document)?;
            let affected = pools.values_mut().filter(|it| it.is_of(&namespace, template.as_str()));
            affected.for_each(PoolState::forget_recipe);
        } else if let Some(config) = stored::content::<PoolConfig>(document)? {
            let pool = pools.entry(id.clone()).or_insert_with(|| PoolState::new(config.clone()));
            pool.configure(config, *generation);
        } else {
            pools.remove(id);
        }
        self.replan();
        Ok(())
    }
}

impl Pools {
    pub(crate) fn new(
        planner: Arc<dyn Pool>,
        templates: Arc<Templates>,
        documents: &Arc<Documents>,
    ) -> Arc<Self> {
        let pools = Arc::new(Self {
            pools: Mutex::default(),
            planner,
            setting: KeyedLock::default(),
            storing: Default::default(),
            changed: watch::Sender::default(),
            planned: Notify::new(),
            capacity: templates.capacity.clone(),
            tasks: templates.tasks.clone(),
            templates,
            documents: documents.clone(),
        });
        documents.subscribe(KIND, &pools);
        documents.watch(templates::KIND, &pools);
        pools
    }

    /// The namespace and the template of each pool that has a member ready.
    pub fn stocked(&self) -> Vec<(Name, Name)> {
        let pools = lock(&self.pools);
        let stocked = pools.values().filter(|pool| pool.ready() > 0);
        stocked.map(|it| (it.config.namespace.clone(), it.config.template.clone())).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.pools).is_empty()
    }

    /// Has the keeper plan the pools again.
    pub fn replan(&self) {
        self.changed.send_replace(());
    }

    /// The booted templates that members are made from.
    pub(crate) fn volumes(&self) -> Result<Vec<Volume>> {
        let pools = lock(&self.pools);
        let recipes =
            pools.values().flat_map(|it| it.members.iter().map(|it| it.recipe).chain(it.recipe));
        recipes.map(|recipe| template_volume(recipe.key)).collect()
    }

    /// Ends every member. Nothing may be making one.
    pub(crate) async fn empty(&self) {
        let members: Vec<_> =
            lock(&self.pools).values_mut().flat_map(|it| it.members.drain(..)).collect();
        Member::stop_all(members).await;
    }

    /// Takes a member that was made from exactly this `template`, if that has a pool of this size.
    pub(crate) fn claim(
        self: &Arc<Self>,
        namespace: &Name,
        template: &TemplateRecord,
        sizes: Sizes,
    ) -> Result<Option<Claim>> {
        let wanted = template.resources(sizes)?;
        let mut pools = lock(&self.pools);
        // A rebuild at another size can leave two pools alike.
        let alike = pools.iter_mut().filter(|(_, pool)| pool.serves(namespace, template, wanted));
        let Some((id, pool)) = alike.max_by_key(|(_, pool)| pool.ready()) else { return Ok(None) };
        let member = pool.claim(Recipe::of(&self.templates, template, sizes)?);
        Ok(Some(Claim { pools: self.clone(), pool: id.clone(), member }))
    }
}

/// A claimed pool member. If it is dropped unused, the member goes back to its pool.
pub(crate) struct Claim {
    pools: Arc<Pools>,
    pool: String,
    /// `None` if the pool was empty.
    pub(crate) member: Option<Member>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(member) = self.member.take()
            && let Some(pool) = lock(&self.pools.pools).get_mut(&self.pool)
        {
            pool.put_back(member);
        }
        self.pools.replan();
    }
}
