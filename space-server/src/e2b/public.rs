//! The ports of sandboxes that were made with `allow_public_traffic`, which need no token.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use space_core::lock;
use space_sandbox::{Result, SandboxInfo, serve::Served};
use tokio::time::Instant;

use super::{interpreter, terms::E2bState};
use crate::{call::Call, shared::PublicPorts};

/// Anyone can cause a search, by naming a sandbox that is not public.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

fn is_public(info: &SandboxInfo) -> bool {
    E2bState::of(info).is_some_and(|terms| terms.public)
}

fn visitor_in(admin: &Served, namespace: &str) -> Result<Served> {
    admin.on_behalf(Some(namespace), None, None, Some("agent"))
}

impl PublicPorts {
    /// The rights of a request by host name that has no token, if it is for a public port.
    pub(crate) async fn visitor(&self, call: &Call) -> Option<Served> {
        let port: u16 = call.part("port").parse().ok()?;
        if port == interpreter::PORT {
            return None;
        }
        let id = call.part("sandbox").parse().ok()?;
        let admin = &call.server.served;
        if !lock(&self.namespaces).contains_key(&id) {
            self.search(admin).await.ok()?;
        }
        let served = visitor_in(admin, lock(&self.namespaces).get(&id)?).ok()?;
        let info = served.runtime().sandboxes().get(id).await.ok()?.inspect().await.ok()?;
        is_public(&info).then_some(served)
    }

    /// One search answers all who waited when it began.
    async fn search(&self, admin: &Served) -> Result<()> {
        let asked = Instant::now();
        let mut last = self.last_search.lock().await;
        match *last {
            Some(began) if began > asked => return Ok(()),
            Some(began) => tokio::time::sleep_until(began + SEARCH_INTERVAL).await,
            None => {}
        }
        let began = Instant::now();
        let mut found = HashMap::new();
        let counts = admin.count_sandboxes().await?;
        for namespace in BTreeSet::from_iter(counts.into_iter().map(|it| it.namespace)) {
            let all = visitor_in(admin, &namespace)?.runtime().sandboxes().list().await?;
            found
                .extend(all.iter().filter(|it| is_public(it)).map(|it| (it.id, namespace.clone())));
        }
        *lock(&self.namespaces) = found;
        *last = Some(began);
        Ok(())
    }
}
