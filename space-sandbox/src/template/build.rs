//! Turns a request for a template into steps, and stores what comes of them.

use std::{collections::BTreeMap, path::PathBuf};

use space_core::{Error, ErrorKind, Result, blocking};

use super::{
    Record, Template,
    dockerfile::{Dockerfile, PATH},
    steps::{Builder, Copy, Step},
};
use crate::{
    api::requests::{Build, Instruction},
    engine::{Caller, cache, rights::Endowment},
    settings::Sizes,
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

impl Caller {
    pub(crate) async fn build(self, request: Build) -> Result<Template> {
        let built = self.with_cache_lease().assemble(request).await;
        cache::trim_if_grown(&self).await;
        built
    }

    async fn assemble(&self, request: Build) -> Result<Template> {
        let name = request.name.parse()?;
        let copies = request.steps.iter().any(|step| matches!(step, Instruction::Copy { .. }));
        if copies || request.dockerfile.is_some() {
            self.require(crate::Role::Admin)?;
        }
        #[cfg(feature = "cluster")]
        let mut request = request;
        #[cfg(feature = "cluster")]
        let _files = self.receive_files(&mut request).await?;
        request.image.iter().try_for_each(|image| self.check_source(image))?;
        request.sizes.over(Default::default())?;
        self.check_access(&request.access).await?;
        let read = request
            .dockerfile
            .map(|path| blocking(|| Dockerfile::read(path, request.context, request.arguments)));
        let dockerfile = futures::future::OptionFuture::from(read).await.transpose()?;
        let source = match (request.image, &dockerfile) {
            (Some(source), _) => source,
            (None, Some(dockerfile)) => {
                dockerfile.source(&request.name, |name| self.has_template(name))
            }
            (None, None) => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "a template needs an image or a Dockerfile",
                ));
            }
        };

        let mut record =
            Record { name: request.name, ..Record::find(self, &source, request.pull).await? };
        if let Some((notice, listener)) = record.notice.as_ref().zip(self.output.as_ref()) {
            listener(format!("space: {notice}\n").as_bytes());
        }
        let reach = (self.namespace.clone(), Endowment::default().with(&request.access).rights);
        record.reach = request.access.policy.is_some().then(|| reach.clone());
        let gate = &record.gate(self, &request.access)?;
        record.spec.resources = request.sizes.over(record.spec.resources)?;
        let _admitted = self.admit_template_vm("build", record.spec.resources).await?;
        let mut steps = match dockerfile {
            Some(dockerfile) => dockerfile.plan(&record.spec.settings, &mut record.spec.service)?,
            None => Vec::new(),
        };
        let first = steps.len();
        steps.extend(request.steps.into_iter().map(Step::from));
        if request.expand_variables {
            expand(&mut steps, first, record.spec.settings.env.clone())?;
        }
        Builder { caller: self, gate, record: &mut record, vm: None, workdirs: Vec::new() }
            .run(steps)
            .await?;

        let (service, shell) = (&mut record.spec.service, record.spec.settings.shell());
        let argv = |line: Option<String>| line.map(|line| [&shell[..], &[line]].concat());
        service.start = argv(request.start).or(service.start.take());
        service.ready = argv(request.ready).or(service.ready.take());
        service.after_restore = argv(request.after_restore).or(service.after_restore.take());
        service.ready_timeout = request.ready_timeout.or(service.ready_timeout);
        if service.start.is_some() || service.ready.is_some() {
            record.reach = Some(reach);
        }
        record.booted = Some(record.prepare(self, Some(gate), Sizes::default()).await?.1);
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            self.upload_template(fleet, &self.namespace, &record.volumes(self)?).await?;
        }
        self.store_template(&name, Some(&record)).await.map(|()| record.describe())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_cannot_double_for_ever() {
        let env = |value: &str| BTreeMap::from([("A".to_owned(), value.to_owned())]);
        let step =
            || Step::Set(crate::settings::Settings { env: env("$A$A"), ..Default::default() });
        let error = expand(&mut [(); 40].map(|()| step()), 0, env("a")).unwrap_err();
        assert!(error.to_string().contains("over the limit of 64 MiB"), "{error}");
    }
}
