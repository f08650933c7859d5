//! A VM that waits in a pool, and how it is made.

use std::time::{Duration, Instant};

use space_core::{Digest, Error, ErrorKind, Resources, Result, SandboxId, random};
use space_net::Subject;

use super::Order;
use crate::{
    engine::{Caller, Engine, create::Seed, instance::Instance, service::failure},
    settings::Sizes,
    stored, template,
};

/// All that a member is made from. One of another recipe is out of date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Recipe {
    pub(super) resources: Resources,
    /// That of the booted template.
    pub(super) key: Digest,
    /// The operator's authorities, which a guest is given as it starts.
    roots: Digest,
}

impl Recipe {
    pub(super) fn of(engine: &Engine, template: &template::Record, sizes: Sizes) -> Result<Self> {
        let (spec, key) = template.at(engine, sizes)?;
        let roots = stored::digest(&engine.gateway.extra_roots())?;
        Ok(Self { resources: spec.resources, key, roots })
    }
}

/// It has had the after-restore step, under the id that its sandbox will have. Its gate allows nothing.
#[derive(Debug)]
pub(in crate::engine) struct Member {
    pub(in crate::engine) instance: Instance,
    pub(in crate::engine) seed: Seed,
    pub(super) recipe: Recipe,
    warm: Option<String>,
    /// How long it took to make, not counting the boot of its template.
    pub(super) took: Duration,
}

impl Member {
    pub(super) async fn make(caller: &Caller, order: &Order) -> Result<Self> {
        let caller = &caller.with_cache_lease();
        let template = caller.template_record(&order.template)?;
        let recipe = Recipe::of(caller, &template, order.sizes)?;
        let seed = caller.seed_of_template(&template, order.sizes, true).await?;
        let (began, sandbox) = (Instant::now(), SandboxId::from_bytes(random()));
        let subject =
            Subject { namespace: order.namespace.clone(), sandbox, log: sandbox.to_string() };
        let gate = caller.gate(subject, &Default::default())?;
        let instance = match &seed.booted {
            Some(booted) => booted.restore(caller, &gate, &seed.origin).await?,
            None => {
                let origin = seed.origin.clone();
                Instance::start(&caller.backends, &gate, &seed.spec, origin, false).await?
            }
        };
        let warm = async {
            caller.while_open(warm(caller, &instance, &seed, order.warm.as_deref())).await?;
            instance.set_paused(true).await
        };
        match warm.await {
            Ok(()) => {
                Ok(Self { instance, seed, recipe, warm: order.warm.clone(), took: began.elapsed() })
            }
            Err(error) => {
                instance.stop(error.clone()).await;
                Err(error)
            }
        }
    }

    pub(super) fn fits(&self, recipe: Recipe, order: &Order) -> bool {
        self.recipe == recipe && self.warm == order.warm && self.instance.fate().is_none()
    }

    pub(super) async fn dismiss(members: Vec<Self>) {
        let reason = || Error::new(ErrorKind::Interrupted, "its pool has no more use for it");
        futures::future::join_all(members.iter().map(|it| it.instance.stop(reason()))).await;
    }
}

/// Does what a claim and a first command do. That maps their pages, and under emulation translates
/// their code.
async fn warm(engine: &Engine, instance: &Instance, seed: &Seed, line: Option<&str>) -> Result<()> {
    let (guest, limit) = (instance.with(&seed.spec.settings), engine.guest_timeout);
    if let Some(line) = line {
        let output = guest.shell(line).timeout(limit).output().await?;
        if !output.status.success() {
            let printed = [output.stdout, output.stderr].concat();
            return Err(failure("the command that warms a member", output.status, &printed));
        }
    }
    instance.set_paused(true).await?;
    instance.set_paused(false).await?;
    // An image may have neither a shell nor `true`.
    for mut command in [guest.shell("echo"), guest.command_of(&["true".into()])] {
        let _ = tokio::time::timeout(limit, command.output()).await;
    }
    Ok(())
}
