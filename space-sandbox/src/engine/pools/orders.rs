//! The operations on pools.

use space_core::{Document, Error, ErrorKind, Name, Resources, Result, Size, lock, random};

use super::{KIND, Member, Order, Rack};
use crate::{
    PoolInfo,
    api::requests::{Nothing, OnTemplate, SetPool},
    engine::{Caller, budget::Deadline},
    stored,
};

const MAX_MEMBERS: u32 = 1024;
const MAX_POOLS: usize = 256;

fn removed() -> Error {
    Error::new(ErrorKind::Interrupted, "the pool was removed")
}

impl Caller {
    pub(crate) async fn set_pool(self, request: SetPool) -> Result<PoolInfo> {
        let SetPool { name, size, max, warm, sizes } = request;
        let (namespace, template, max) =
            (self.namespace.clone(), name.parse()?, max.unwrap_or(size));
        let order = Order { namespace, template, sizes, size, max, warm };
        let template = self.template_record(&order.template)?;
        let resources = template.resources(sizes)?;
        self.check_order(&order, resources)?;
        let is_replaced = |rack: &Rack| {
            rack.is_of(&self.namespace, &name)
                && template.resources(rack.order.sizes).is_ok_and(|it| it == resources)
        };
        if max == 0 {
            let _turn = self.pools.turn.lock().await;
            self.remove_racks(is_replaced).await?;
            return Ok(Rack { resources, ..Rack::new(order, 0) }.describe());
        }
        let turn = self.turn_to_make(stored::digest(&(KIND, &self.namespace))?).await;
        self.check_pool_quota(resources, self.memory_in_pools(max, resources, is_replaced))?;
        // A first member shows that the order can be met, before it replaces one that could.
        let is_proven = |rack: &Rack| is_replaced(rack) && rack.order.warm == order.warm;
        let is_proven = lock(&self.pools.racks).values().any(is_proven);
        let mut first = None;
        if !is_proven {
            let _room = self.room(resources, Deadline::after(None)).await?;
            first = Some(Member::make(&self, &order).await?);
        }
        let (id, made) = self.place_order(order, first, is_replaced).await?;
        drop(turn);
        self.while_open(self.filled(&id, made)).await
    }

    fn check_order(&self, order: &Order, resources: Resources) -> Result<()> {
        let Order { size, max, .. } = *order;
        if size > max || max > MAX_MEMBERS {
            let message = format!(
                "a pool of {size} that grows to {max}: the size cannot be over the maximum, \
                 nor that over {MAX_MEMBERS}"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.check_pool_budget(self.share(None, size.max(max.min(1))), resources)
    }

    /// The most that the namespace's pools could come to, with a new one of `max` members.
    fn memory_in_pools(
        &self,
        max: u32,
        resources: Resources,
        is_replaced: impl Fn(&Rack) -> bool,
    ) -> Size {
        self.read_recipes();
        let racks = lock(&self.pools.racks);
        let own = racks.values().filter(|rack| rack.order.namespace == self.namespace);
        let kept = own.filter(|rack| !is_replaced(rack)).map(|it| (it.order.max, it.resources));
        let bytes = |(max, each): (u32, Resources)| u64::from(max) * each.memory().as_bytes();
        Size::bytes(kept.chain([(max, resources)]).map(bytes).sum())
    }

    /// Returns the pool's id, and how many members it has had.
    async fn place_order(
        &self,
        order: Order,
        first: Option<Member>,
        is_replaced: impl Fn(&Rack) -> bool,
    ) -> Result<(String, u64)> {
        let _turn = self.pools.turn.lock().await;
        self.template_record(&order.template)?;
        let (id, generation) = {
            let racks = lock(&self.pools.racks);
            let own = racks.values().filter(|rack| rack.order.namespace == self.namespace);
            match racks.iter().find(|(_, rack)| is_replaced(rack)) {
                Some((id, rack)) => (id.clone(), rack.generation + 1),
                None if own.count() < MAX_POOLS => {
                    (format!("{:x}", u128::from_ne_bytes(random())), 1)
                }
                None => {
                    let message = format!("a namespace has at most {MAX_POOLS} pools");
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
            }
        };
        self.store(Document::new(KIND, &id, generation, stored::encode(&order)?)).await?;
        let mut racks = lock(&self.pools.racks);
        let rack = racks.get_mut(&id).ok_or_else(removed)?;
        let made = rack.made;
        first.into_iter().for_each(|member| rack.add(member));
        self.pools.nudge();
        Ok((id, made))
    }

    /// Waits until the pool is full, or would be but for claims.
    async fn filled(&self, id: &str, made: u64) -> Result<PoolInfo> {
        loop {
            let looked = self.pools.looked.notified();
            {
                let racks = lock(&self.pools.racks);

                let rack = racks.get(id).ok_or_else(removed)?;
                let pool = rack.describe();
                if let Some(error) = pool.failure {
                    return Err(error.during("the pool is set, and cannot be filled"));
                } else if rack.is_planned
                    && (pool.ready >= pool.target || rack.made - made >= pool.target.into())
                {
                    return Ok(pool);
                }
            }
            looked.await;
        }
    }

    pub(crate) async fn list_pools(self, _: Nothing) -> Result<Vec<PoolInfo>> {
        // A node that has just heard of a pool does not know its share yet.
        let looked = self.pools.looked.notified();
        if self.is_in_cluster() && lock(&self.pools.racks).values().any(|rack| !rack.is_planned) {
            self.pools.nudge();
            self.closing.run_until_cancelled(looked).await;
        }
        self.read_recipes();
        let racks = lock(&self.pools.racks);
        let own = racks.values().filter(|rack| rack.order.namespace == self.namespace);
        let mut pools: Vec<_> = own.map(Rack::describe).collect();
        pools.sort_by_key(|pool| (pool.template.clone(), pool.resources.memory()));
        Ok(pools)
    }

    pub(crate) async fn remove_pools(self, request: OnTemplate) -> Result<()> {
        self.remove_pools_and(&request.name, async { Ok(()) }).await
    }

    /// Removes the pools of a template, and lets none be set until `then` is done.
    pub(crate) async fn remove_pools_and(
        &self,
        template: &Name,
        then: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let _turn = self.pools.turn.lock().await;
        self.remove_racks(|rack| rack.is_of(&self.namespace, template.as_str())).await?;
        then.await
    }

    /// The caller has the turn.
    async fn remove_racks(&self, is_removed: impl Fn(&Rack) -> bool) -> Result<()> {
        let document = |(id, rack): (&String, &Rack)| {
            is_removed(rack).then(|| Document::new(KIND, id, rack.generation, ""))
        };
        let documents: Vec<_> = lock(&self.pools.racks).iter().filter_map(document).collect();
        for document in documents {
            let take = |rack: &mut Rack| std::mem::take(&mut rack.members);
            let members = lock(&self.pools.racks).get_mut(&document.id).map(take);
            let removed = self.store(document).await;
            Member::dismiss(members.unwrap_or_default().into()).await;
            removed?;
        }
        Ok(())
    }
}
