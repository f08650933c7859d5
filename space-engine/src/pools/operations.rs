//! Sets, lists and removes pools.

use space_api::{Caller, requests::SetPool, types::PoolInfo};
use space_core::{Document, Error, ErrorKind, Name, Resources, Result, Size, lock, random};
use tokio::sync::MutexGuard;

use super::{KIND, Member, PoolConfig, PoolState, Pools};
use crate::{capacity::Deadline, stored};

const MAX_MEMBERS: u32 = 1024;
const MAX_POOLS: usize = 256;

fn removed() -> Error {
    Error::new(ErrorKind::Interrupted, "the pool was removed")
}

impl Pools {
    pub(crate) async fn set(&self, caller: &Caller, request: SetPool) -> Result<PoolInfo> {
        let SetPool { name, size, max, warm, sizes } = request;
        let namespace = &caller.namespace;
        let max = max.unwrap_or(size);
        let config = PoolConfig {
            namespace: namespace.clone(),
            template: name.parse()?,
            sizes,
            size,
            max,
            warm,
        };
        let template = self.templates.library.get(namespace, &config.template)?;
        let resources = template.resources(sizes)?;
        self.check_config(&config, resources)?;
        let is_replaced = |pool: &PoolState| pool.serves(namespace, &template, resources);
        if max == 0 {
            self.remove_matching(&self.storing.lock().await, is_replaced).await?;
            let mut empty = PoolState::new(config);
            empty.resources = resources;
            return Ok(empty.describe());
        }

        let setting = self.setting.lock(namespace.clone()).await;
        let memory = self.memory_with(&config, resources, is_replaced);
        self.capacity.check_pool_quota(namespace, resources, memory)?;
        // Build one member first, so that a broken configuration does not replace a working pool.
        let is_proven =
            lock(&self.pools).values().any(|it| is_replaced(it) && it.config.warm == config.warm);
        let mut first = None;
        if !is_proven {
            let _reservation = self.capacity.reserve(resources, Deadline::after(None)).await?;
            first = Some(Member::make(&self.templates, &config, caller.progress.clone()).await?);
        }
        let (id, made) = self.store(config, first, is_replaced).await?;
        drop(setting);
        self.tasks.while_open(self.wait_until_filled(&id, made)).await
    }

    fn check_config(&self, config: &PoolConfig, resources: Resources) -> Result<()> {
        let PoolConfig { size, max, .. } = *config;
        if size > max || max > MAX_MEMBERS {
            let message = format!(
                "a pool of {size} that grows to {max}: the size cannot be over the maximum, \
                 nor that over {MAX_MEMBERS}"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let least = self.capacity.share.pool_share(None, size.max(max.min(1)));
        self.capacity.check_pool_budget(least, resources)
    }

    /// The most memory that a namespace's pools could come to with a `new` one.
    fn memory_with(
        &self,
        new: &PoolConfig,
        resources: Resources,
        is_replaced: impl Fn(&PoolState) -> bool,
    ) -> Size {
        self.read_recipes();
        let pools = lock(&self.pools);
        let kept =
            pools.values().filter(|it| it.config.namespace == new.namespace && !is_replaced(it));
        let all = kept.map(|it| (it.config.max, it.resources)).chain([(new.max, resources)]);
        Size::bytes(all.map(|(max, each)| u64::from(max) * each.memory().as_bytes()).sum())
    }

    /// Returns the pool's id, and how many members it has had.
    async fn store(
        &self,
        config: PoolConfig,
        first: Option<Member>,
        is_replaced: impl Fn(&PoolState) -> bool,
    ) -> Result<(String, u64)> {
        let _storing = self.storing.lock().await;
        self.templates.library.get(&config.namespace, &config.template)?;
        let (id, generation) = {
            let pools = lock(&self.pools);
            let own = pools.values().filter(|pool| pool.config.namespace == config.namespace);
            match pools.iter().find(|(_, pool)| is_replaced(pool)) {
                Some((id, pool)) => (id.clone(), pool.generation + 1),
                None if own.count() < MAX_POOLS => {
                    (format!("{:x}", u128::from_ne_bytes(random())), 1)
                }
                None => {
                    let message = format!("a namespace has at most {MAX_POOLS} pools");
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
            }
        };
        self.documents
            .store(Document::new(KIND, &id, generation, stored::encode(&config)?))
            .await?;
        let mut pools = lock(&self.pools);
        let pool = pools.get_mut(&id).ok_or_else(removed)?;
        let made = pool.made;
        first.into_iter().for_each(|member| pool.add(member));
        self.replan();
        Ok((id, made))
    }

    /// Waits until the pool is full, counting members claimed meanwhile. `made` is the starting count.
    async fn wait_until_filled(&self, id: &str, made: u64) -> Result<PoolInfo> {
        loop {
            let planned = self.planned.notified();
            {
                let pools = lock(&self.pools);
                let pool = pools.get(id).ok_or_else(removed)?;
                let info = pool.describe();
                let is_full = info.ready >= info.target || pool.made - made >= info.target.into();
                if let Some(error) = info.failure {
                    return Err(error.during("the pool is set, and cannot be filled"));
                } else if pool.is_planned && is_full {
                    return Ok(info);
                }
            }
            planned.await;
        }
    }

    pub(crate) async fn list(&self, namespace: &Name) -> Vec<PoolInfo> {
        // A pool that was just read has no target yet.
        let planned = self.planned.notified();
        if lock(&self.pools).values().any(|pool| !pool.is_planned) {
            self.replan();
            self.tasks.closing.run_until_cancelled(planned).await;
        }
        self.read_recipes();
        let pools = lock(&self.pools);
        let own = pools.values().filter(|pool| pool.config.namespace == *namespace);
        let mut all: Vec<_> = own.map(PoolState::describe).collect();
        all.sort_by_key(|pool| (pool.template.clone(), pool.resources.memory()));
        all
    }

    /// Removes the pools of a template.
    pub(crate) async fn remove(&self, namespace: &Name, template: &Name) -> Result<()> {
        let storing = self.storing.lock().await;
        self.remove_matching(&storing, |pool| pool.is_of(namespace, template.as_str())).await
    }

    /// Removes a template with its pools. No pool of it can be set in between.
    pub(crate) async fn remove_template(&self, namespace: &Name, template: &Name) -> Result<()> {
        let storing = self.storing.lock().await;
        self.remove_matching(&storing, |pool| pool.is_of(namespace, template.as_str())).await?;
        self.templates.library.store(namespace, template, None).await
    }

    async fn remove_matching(
        &self,
        _storing: &MutexGuard<'_, ()>,
        is_removed: impl Fn(&PoolState) -> bool,
    ) -> Result<()> {
        let removal = |(id, pool): (&String, &PoolState)| {
            is_removed(pool).then(|| Document::new(KIND, id, pool.generation, ""))
        };
        let removals: Vec<_> = lock(&self.pools).iter().filter_map(removal).collect();
        for document in removals {
            let members =
                lock(&self.pools).get_mut(&document.id).map(|it| std::mem::take(&mut it.members));
            let removed = self.documents.store(document).await;
            Member::stop_all(members.unwrap_or_default().into()).await;
            removed?;
        }
        Ok(())
    }
}
