//! The options of new sandboxes, and changes to them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use space_sandbox::{
    CheckpointId, CreateSandbox, Idle, Moment, Result, Runtime, Sandbox, SandboxInfo, Timeline,
    Update,
};

use crate::{
    access::permit,
    arguments::{Choices, Create, Fork},
    output::{Output, name},
    sizes::{Sizes, size},
};

impl Choices {
    fn timeline(&self, base: Timeline) -> Option<Timeline> {
        let timeline = base
            .every(over(self.checkpoint_every, base.every))
            .disk_every(over(self.checkpoint_disk_every, base.disk_every));
        self.checkpoint_every
            .or(self.checkpoint_disk_every)
            .or(self.reach)
            .map(|_| timeline.reach(self.reach.unwrap_or(base.reach)))
    }

    fn idle(&self, mut idle: Idle) -> Option<Idle> {
        idle.pause_after = over(self.pause_after, idle.pause_after);
        idle.suspend_after = over(self.suspend_after, idle.suspend_after);
        idle.remove_after = over(self.remove_after, idle.remove_after);
        self.pause_after.or(self.suspend_after).or(self.remove_after).map(|_| idle)
    }
}

fn over(given: Option<Duration>, base: Option<Duration>) -> Option<Duration> {
    given.or(base).filter(|time| *time != Duration::MAX)
}

/// Gives a builder what `Choices` has, on top of a timeline and an idle policy.
macro_rules! choose {
    ($builder:expr, $choices:expr, $timeline:expr, $idle:expr) => {{
        let builder = $builder;
        let choices = &$choices;
        let builder = choices.label.iter().fold(builder, |it, (key, value)| it.label(key, value));
        let builder = choices
            .timeline($timeline)
            .into_iter()
            .fold(builder, |it, timeline| it.timeline(timeline));
        let builder = choices.idle($idle).into_iter().fold(builder, |it, idle| it.idle(idle));
        let builder =
            choices.recover_from.into_iter().fold(builder, |it, from| it.recover_from(from));
        choices.lifetime.into_iter().fold(builder, |it, lifetime| it.lifetime(lifetime))
    }};
}

impl Create {
    /// Gives `create` all options but those of the checkout.
    pub(crate) fn configure(self, create: CreateSandbox, durable: bool) -> Result<CreateSandbox> {
        let timeline = if durable { Timeline::default() } else { Timeline::off() };
        let mut create = choose!(
            size!(create.durable(durable), self.sizes),
            self.choices,
            timeline,
            Idle::default()
        );
        create = self.name.into_iter().fold(create, CreateSandbox::name);
        create = self.idempotency_key.into_iter().fold(create, CreateSandbox::idempotency_key);
        create = self.pull.into_iter().fold(create, CreateSandbox::pull);
        create = self.wait.into_iter().fold(create, CreateSandbox::wait);
        create = self.settings.user.into_iter().fold(create, CreateSandbox::user);
        create = self.settings.cwd.into_iter().fold(create, CreateSandbox::workdir);
        create = self
            .settings
            .env
            .into_iter()
            .fold(create, |create, (name, value)| create.env(name, value));
        let permissions = self.permissions.as_deref().map(crate::agent::read).transpose()?;
        create = permissions.into_iter().fold(create, CreateSandbox::permissions);
        Ok(permit!(if self.cold_boot { create.cold_boot() } else { create }, self.access))
    }

    pub(crate) async fn durable(
        self,
        runtime: &Runtime,
        create: CreateSandbox,
        output: &Output,
    ) -> Result<()> {
        let checkout = self.checkout.clone();
        let create = self.configure(create, true)?;
        let workspace = checkout.workspace(runtime).await?;
        let sandbox = checkout.create(runtime, create, workspace.as_deref()).await?;
        let info = sandbox.inspect().await?;
        output.notices(&sandbox).await;
        output.show(&info, name(&info));
        Ok(())
    }
}

pub(crate) async fn update(
    sandbox: &Sandbox,
    sizes: Sizes,
    choices: Choices,
    unlabel: Vec<String>,
) -> Result<()> {
    let SandboxInfo { timeline, idle, .. } = sandbox.inspect().await?;
    let update = unlabel.into_iter().fold(sandbox.update(), Update::remove_label);
    choose!(size!(update, sizes), choices, timeline, idle).await
}

pub(crate) fn moment(checkpoint: Option<CheckpointId>, ago: Option<Duration>) -> Option<Moment> {
    checkpoint
        .map(Moment::from)
        .or(ago.map(|ago| SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH).into()))
}

/// The forks that could be made stay, even if another could not.
pub(crate) async fn fork(sandbox: &Sandbox, options: Fork, output: &Output) -> Result<()> {
    let SandboxInfo { timeline, idle, .. } = sandbox.inspect().await?;
    let mut fork = choose!(sandbox.fork().durable(true), options.choices, timeline, idle);
    fork = options.name.into_iter().fold(fork, space_sandbox::Fork::name);
    fork = moment(options.from, options.ago).into_iter().fold(fork, space_sandbox::Fork::from);
    fork = options.wait.into_iter().fold(fork, space_sandbox::Fork::wait);
    fork = permit!(fork, options.access);
    let forks = match options.count {
        Some(count) => fork.many(count).await?,
        None => vec![Ok(fork.await?)],
    };
    let mut made = Vec::new();
    for fork in forks.iter().flatten() {
        made.push(fork.inspect().await?);
    }
    let names: Vec<_> = made.iter().map(name).collect();
    match forks.into_iter().find_map(Result::err) {
        Some(error) if !made.is_empty() => {
            return Err(error.during(format!("only {} could be made", names.join(", "))));
        }
        Some(error) => return Err(error),
        None => output.show(&made, names.join("\n")),
    }
    Ok(())
}
