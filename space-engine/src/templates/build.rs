//! Turns a request for a template into steps, and stores what comes of them.

use std::{collections::BTreeMap, path::PathBuf};

use space_api::{
    Caller,
    requests::{Build, Instruction, OptionChanges},
    settings::Sizes,
    types::Template,
};
use space_core::{Error, ErrorKind, Name, Result, Role, blocking, now};

use super::{
    Job, TemplateRecord, Templates,
    dockerfile::{Dockerfile, PATH},
    steps::{Builder, Copy, Step},
};
use crate::{
    network::InitialRights,
    record::{Deadlines, Options, Spec},
};

impl From<Instruction> for Step {
    fn from(instruction: Instruction) -> Self {
        match instruction {
            Instruction::Run(line) => Self::Shell(line),
            Instruction::RunAs { user, line } => Self::ShellAs { user, line },
            Instruction::Set(settings) => Self::Set(settings),
            Instruction::Copy { from, to } => {
                let name = from.file_name().filter(|_| !from.is_dir()).map(PathBuf::from);
                Self::Copy(Copy { from, to, name, ..Copy::default() })
            }
        }
    }
}

/// Replaces the variables in the settings of the steps from the `first` on.
fn expand(steps: &mut [Step], first: usize, mut env: BTreeMap<String, String>) -> Result<()> {
    let used = super::words::Used::default();
    env.entry("PATH".into()).or_insert(PATH.into());
    for (n, step) in steps.iter_mut().enumerate() {
        let Step::Set(settings) = step else { continue };
        for text in settings.env.values_mut().chain(&mut settings.workdir).filter(|_| n >= first) {
            let find = |name: &str| env.get(name).map(|it| used.add(it).map(|()| it)).transpose();
            let expanded = shellexpand::env_with_context(text, find);
            *text = expanded.map_err(|it| Error::new(ErrorKind::InvalidInput, it.cause))?.into();
        }
        env.extend(settings.env.clone());
    }
    Ok(())
}

/// Sets the commands that a request names, in place of those of its Dockerfile or its base.
fn set_startup(spec: &mut Spec, request: &Build) {
    let shell = spec.settings.shell();
    let argv = |line: &Option<String>| line.clone().map(|line| [&shell[..], &[line]].concat());
    let startup = &mut spec.startup;
    startup.start = argv(&request.start).or(startup.start.take());
    startup.ready = argv(&request.ready).or(startup.ready.take());
    startup.after_restore = argv(&request.after_restore).or(startup.after_restore.take());
    startup.ready_timeout = request.ready_timeout.or(startup.ready_timeout);
}

async fn read_dockerfile(request: &Build) -> Result<Option<Dockerfile>> {
    let Some(path) = request.dockerfile.clone() else { return Ok(None) };
    let context = request.context.clone();
    let arguments = request.arguments.clone();
    blocking(|| Dockerfile::read(path, context, arguments)).await.map(Some)
}

/// The steps of the Dockerfile, and then those of the request.
fn plan(request: &Build, dockerfile: Option<Dockerfile>, spec: &mut Spec) -> Result<Vec<Step>> {
    let mut steps = match dockerfile {
        Some(dockerfile) => dockerfile.plan(&spec.settings, &mut spec.startup)?,
        None => Vec::new(),
    };
    let first = steps.len();
    steps.extend(request.steps.iter().cloned().map(Step::from));
    if request.expand_variables {
        expand(&mut steps, first, spec.settings.env.clone())?;
    }
    Ok(steps)
}

impl Templates {
    /// Reports the mistakes in a request that can be found before any slow work.
    async fn check(&self, caller: &Caller, request: &Build) -> Result<()> {
        if request.reads_host_files() {
            caller.require(Role::Admin)?;
        }
        request.image.iter().try_for_each(|image| caller.check_source(image))?;
        request.sizes.over(Default::default())?;
        let labels = request.labels.iter().map(|(key, value)| (key.clone(), Some(value.clone())));
        let choices = OptionChanges { labels: labels.collect(), ..Default::default() };
        Options::default().apply(&choices, &mut Deadlines::default())?;
        self.gates.check(&request.access).await
    }

    /// The image or the template that a build starts from, under the name of the new one.
    async fn base(
        &self,
        job: &Job,
        request: &Build,
        dockerfile: Option<&Dockerfile>,
    ) -> Result<TemplateRecord> {
        let exists = |name: &Name| self.library.contains(&job.namespace, name);
        let source =
            request.image.clone().or_else(|| Some(dockerfile?.source(&request.name, exists)));
        let source = source.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "a template needs an image or a Dockerfile")
        })?;
        let base = self.find(job, &source, request.pull).await?;
        base.notice.iter().for_each(|notice| job.print(format!("space: {notice}\n").as_bytes()));
        Ok(TemplateRecord { name: request.name.clone(), labels: request.labels.clone(), ..base })
    }

    pub(crate) async fn build(&self, caller: &Caller, request: Build) -> Result<Template> {
        let name = request.name.parse()?;
        self.check(caller, &request).await?;
        let job = &self.job(caller);
        let dockerfile = read_dockerfile(&request).await?;
        let mut record = self.base(job, &request, dockerfile.as_ref()).await?;

        let reach = (job.namespace.clone(), InitialRights::default().with(&request.access).rights);
        record.reach = request.access.policy.is_some().then(|| reach.clone());
        let gate = &self.gate(job, &record, &request.access)?;
        record.spec.resources = request.sizes.over(record.spec.resources)?;
        let size = record.spec.resources;
        let _admitted = self.capacity.admit_template_vm(&job.namespace, "build", size).await?;
        let steps = plan(&request, dockerfile, &mut record.spec)?;
        let builder = Builder {
            templates: self,
            job,
            gate,
            record: &mut record,
            vm: None,
            workdirs: Vec::new(),
        };
        builder.run(steps).await?;

        set_startup(&mut record.spec, &request);
        if record.spec.startup.start.is_some() || record.spec.startup.ready.is_some() {
            record.reach = Some(reach);
        }
        record.booted = Some(self.prepare(job, &record, Some(gate), Sizes::default()).await?.key);
        // A build that changes nothing gives the same template, with the same time.
        let unchanged = self.library.get(&job.namespace, &name).ok().filter(|last| {
            *last == TemplateRecord { built: last.built, notice: None, ..record.clone() }
        });
        record.built = Some(unchanged.and_then(|last| last.built).unwrap_or_else(now));
        let volumes = record.volumes(self.backend())?;
        self.vms.volumes.remote.share_template(&job.namespace, &volumes).await?;
        self.library.store(&job.namespace, &name, Some(&record)).await.map(|()| record.describe())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_cannot_double_for_ever() {
        let env = |value: &str| BTreeMap::from([("A".to_owned(), value.to_owned())]);
        let step =
            || Step::Set(space_api::settings::Settings { env: env("$A$A"), ..Default::default() });
        let error = expand(&mut [(); 40].map(|()| step()), 0, env("a")).unwrap_err();
        assert!(error.to_string().contains("over the limit of 64 MiB"), "{error}");
    }
}
