//! What every [`Credentials`] must do.

use std::{fmt, sync::Arc};

use futures::{FutureExt, future::try_join_all};
use space_core::{Case, Credentials, Result, SandboxId, SecretRequest, cases, random};

/// The suite for a provider of secrets. Run its cases one at a time.
pub const CREDENTIALS: &[Case<Provider>] = cases![
    a_fetch_gives_the_present_value,
    an_unknown_name_is_no_error,
    fetches_may_overlap_and_be_dropped,
    debug_hides_the_value,
];

type Store = dyn Fn(&str) -> Result<()> + Send + Sync;

/// A provider under test.
#[derive(Clone)]
pub struct Provider {
    credentials: Arc<dyn Credentials>,
    name: String,
    store: Arc<Store>,
}

impl Provider {
    /// `credentials` has a secret `name` in the default namespace, whose value `store` changes.
    pub fn new(
        credentials: Arc<dyn Credentials>,
        name: impl Into<String>,
        store: impl Fn(&str) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { credentials, name: name.into(), store: Arc::new(store) }
    }

    fn rotate(&self) -> Result<String> {
        let value = format!("token {:x}/+=", u128::from_ne_bytes(random()));
        (self.store)(&value).map(|()| value)
    }

    async fn fetch(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let request = request(name);
        Ok(self.credentials.fetch(&request).await?.map(|secret| secret.expose().into()))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.credentials.fmt(f)
    }
}

fn request(name: &str) -> SecretRequest {
    SecretRequest::new(name, "default", SandboxId::from_bytes([1; 16]), "api.example.test")
}

/// Keeping a value is the gateway's job, or a revocation could not drop it.
async fn a_fetch_gives_the_present_value(provider: Provider) -> Result<()> {
    for _ in 0..2 {
        let value = provider.rotate()?;
        assert_eq!(provider.fetch(&provider.name).await?, Some(value.into()));
    }
    Ok(())
}

async fn an_unknown_name_is_no_error(provider: Provider) -> Result<()> {
    provider.rotate()?;
    for name in ["NO_SUCH_SECRET", "PATH", &format!("{}_", provider.name)] {
        assert_eq!(provider.fetch(name).await?, None, "{name}");
    }
    Ok(())
}

async fn fetches_may_overlap_and_be_dropped(provider: Provider) -> Result<()> {
    let value = provider.rotate()?;
    drop(provider.fetch(&provider.name).now_or_never());
    let fetched = try_join_all((0..16).map(|_| provider.fetch(&provider.name))).await?;
    assert_eq!(fetched, vec![Some(value.into_bytes()); 16]);
    Ok(())
}

async fn debug_hides_the_value(provider: Provider) -> Result<()> {
    let value = provider.rotate()?;
    let secret = provider.credentials.fetch(&request(&provider.name)).await?;
    let shown = format!("{provider:?} {secret:?}");
    let bytes = format!("{:?}", value.as_bytes());
    assert!(secret.is_some() && !shown.contains(&value) && !shown.contains(&bytes), "{shown}");
    Ok(())
}
