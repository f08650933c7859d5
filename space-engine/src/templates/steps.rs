//! Runs a build's steps in a VM, and caches the disk after each by all that led to it.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use sha2::{Digest as _, Sha256};
use space_api::{
    guest::{Command, FileKind, Target},
    settings::Settings,
};
use space_core::{Digest, Error, ErrorKind, Result, blocking};
use space_net::Gate;
use space_protocol::tree;

use super::{Job, TemplateRecord, Templates, context::Ignored};
use crate::{
    record::{TAIL, command_failed},
    stored,
    vm::{Instance, Previous, Purpose},
    volumes::template_volume,
};

#[derive(Clone, Debug, Serialize)]
pub(crate) enum Step {
    Set(Settings),
    /// A shell line.
    Shell(String),
    ShellAs {
        user: String,
        line: String,
    },
    /// `arguments` are variables for this step alone.
    Run {
        argv: Vec<String>,
        arguments: BTreeMap<String, String>,
    },
    Copy(Copy),
    Write {
        to: PathBuf,
        content: String,
        mode: Option<u32>,
    },
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Copy {
    /// Only its content is a part of the key.
    #[serde(skip)]
    pub(super) from: PathBuf,
    #[serde(skip)]
    pub(super) ignored: Ignored,
    pub(super) to: PathBuf,
    /// The name that a file gets if `to` turns out to be a directory.
    pub(super) name: Option<PathBuf>,
    pub(super) owner: Option<String>,
    pub(super) mode: Option<u32>,
}

impl Copy {
    fn pack(&self, output: impl Write, times: bool) -> io::Result<()> {
        tree::pack(&self.from, output, times, |path, is_directory| {
            self.ignored.allows(path, is_directory)
        })
    }

    async fn digest(&self) -> Result<Digest> {
        struct Hasher(Sha256);
        impl Write for Hasher {
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                self.0.update(data);
                Ok(data.len())
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let copy = self.clone();
        let mut hasher = Hasher(Sha256::new());
        Ok(blocking(move || {
            copy.pack(&mut hasher, false).map(|()| Digest::from_bytes(hasher.0.finalize().into()))
        })
        .await?)
    }

    async fn run(
        &self,
        guest: &Target,
        settings: &Settings,
        content: Option<Digest>,
    ) -> Result<()> {
        let is_directory = guest
            .fs()
            .user("0")
            .metadata(&self.to)
            .await
            .is_ok_and(|to| to.kind == FileKind::Directory);
        let written = self.to.as_os_str().as_encoded_bytes();
        let into = is_directory || written.ends_with(b"/") || written.ends_with(b"/.");
        let to =
            self.name.as_ref().filter(|_| into).map_or(self.to.clone(), |name| self.to.join(name));
        let to: PathBuf = settings.resolve(to).components().collect();
        let directory = to.parent().filter(|_| self.name.is_some()).unwrap_or(&to);
        guest.create_dir_for(directory, self.owner.clone()).await?;
        let copy = self.clone();
        guest
            .unpack_for(&to, self.owner.clone(), self.mode, move |output| copy.pack(output, true))
            .await?;
        if Some(self.digest().await?) != content {
            return Err(Error::new(ErrorKind::Busy, "it changed during the build"));
        }
        Ok(())
    }
}

impl Step {
    fn describe(&self) -> String {
        let text = match self {
            Self::Set(_) => String::new(),
            Self::Shell(line) | Self::ShellAs { line, .. } => format!("run {line}"),
            Self::Run { argv, .. } => format!("run {}", argv.join(" ")),
            Self::Copy(copy) => {
                format!("copy {}", copy.from.file_name().map_or(&*copy.from, Path::new).display())
            }
            Self::Write { to, .. } => format!("write {}", to.display()),
        };
        text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(100).collect()
    }
}

pub(super) struct Builder<'a> {
    pub(super) templates: &'a Templates,
    pub(super) job: &'a Job,
    pub(super) gate: &'a Arc<Gate>,
    pub(super) record: &'a mut TemplateRecord,
    /// Booted for a step that is not cached. Its disk is always that of `record`.
    pub(super) vm: Option<Instance>,
    /// The working directories named since the last step, and for whom. The next step makes them.
    pub(super) workdirs: Vec<(String, Option<String>)>,
}

impl Builder<'_> {
    pub(super) async fn run(mut self, steps: Vec<Step>) -> Result<()> {
        let outcome = self.run_steps(steps).await;
        self.shut_down().await;
        outcome
    }

    async fn run_steps(&mut self, steps: Vec<Step>) -> Result<()> {
        let count = steps.iter().filter(|step| !matches!(step, Step::Set(_))).count();
        let mut number = 0;
        for step in steps {
            if let Step::Set(settings) = step {
                self.apply(settings)?;
            } else {
                number += 1;
                let task = format!("step {number} of {count}, {}", step.describe());
                self.step(&step, &task).await.map_err(|error| error.during(task))?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: Settings) -> Result<()> {
        let has_workdir = change.workdir.is_some();
        let settings = &mut self.record.spec.settings;
        settings.apply(change)?;
        let workdir = settings.workdir.clone().filter(|_| has_workdir);
        self.workdirs.extend(workdir.map(|path| (path, settings.user.clone())));
        Ok(())
    }

    async fn shut_down(&mut self) {
        if let Some(vm) = self.vm.take() {
            vm.stop(Error::new(ErrorKind::Interrupted, "the step is done")).await;
        }
    }

    /// The key of the disk after `step`. `content` is the digest of what that copies.
    fn cache_key(&self, step: &Step, content: Option<Digest>) -> Result<Digest> {
        let spec = &self.record.spec;
        let key = stored::digest(&(
            &self.workdirs,
            spec.image,
            spec.resources.disk(),
            &spec.settings,
            self.record.disk,
            // A step may make a private key, which another tenant must not get.
            &self.job.namespace,
            self.record.scope(),
            step,
            content,
        ))?;
        self.templates
            .backend()
            .disk_format
            .as_ref()
            .map_or(Ok(key), |it| stored::digest(&(key, it)))
    }

    async fn step(&mut self, step: &Step, task: &str) -> Result<()> {
        let Self { templates, job, .. } = *self;
        let content = if let Step::Copy(copy) = step { Some(copy.digest().await?) } else { None };
        let key = self.cache_key(step, content)?;
        let workdirs = std::mem::take(&mut self.workdirs);
        let volume = template_volume(key)?;
        let _making = templates.making.lock(key).await;
        job.lease.mark_used(&volume).await;
        let is_cached = templates.vms.volumes.path(&volume).exists();
        if !is_cached {
            job.progress.report(task, 0, None);
            let spec = &self.record.spec;
            let vm = match self.vm.take() {
                Some(vm) => vm,
                None => templates.boot_disk(self.record, self.gate, spec).await?,
            };
            let vm = &*self.vm.insert(vm);
            let guest = vm.target(&spec.settings);
            for (path, user) in workdirs {
                guest.create_dir_for(path.as_ref(), user).await?;
            }
            guest.make_workdir(&spec.settings).await?;
            step.perform(job, &guest, &spec.settings, content).await?;
            let draft = templates.vms.volumes.draft().await?;
            let saved = vm.capture(&draft.path(), Purpose::Disk, Previous::default()).await;
            draft.publish_if(saved, &volume).await?;
        }
        self.record.disk = Some(key);
        self.record.disk_format.clone_from(&templates.backend().disk_format);
        // A command may change more than the disk, and the next step must not depend on that.
        if is_cached || matches!(step, Step::Shell(_) | Step::ShellAs { .. } | Step::Run { .. }) {
            self.shut_down().await;
        }
        Ok(())
    }
}

impl Step {
    async fn perform(
        &self,
        job: &Job,
        guest: &Target,
        settings: &Settings,
        content: Option<Digest>,
    ) -> Result<()> {
        match self {
            Self::Set(_) => Ok(()),
            Self::Shell(line) => execute(job, &mut guest.shell(line)).await,
            Self::ShellAs { user, line } => execute(job, guest.shell(line).user(user)).await,
            Self::Run { argv, arguments } => {
                let arguments =
                    arguments.iter().filter(|(name, _)| !settings.env.contains_key(*name));
                execute(job, guest.command_of(argv).envs(arguments)).await
            }
            Self::Copy(copy) => copy.run(guest, settings, content).await,
            Self::Write { to, content, mode } => {
                guest.fs().user("0").write(to, content).await?;
                guest.fs().user("0").set_mode(to, mode.unwrap_or(0o644)).await
            }
        }
    }
}

async fn execute(job: &Job, command: &mut Command) -> Result<()> {
    let mut child = command.spawn().await?;
    let outputs = child.stdout.take().into_iter().chain(child.stderr.take());
    let mut outputs = stream::select_all(outputs.map(StreamExt::fuse));
    let mut tail = Vec::new();
    while let Some(data) = outputs.try_next().await? {
        job.print(&data);
        tail.extend_from_slice(&data);
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    let status = child.wait().await?;
    // A background job must not write while the disk is saved.
    child.kill().await?;
    if status.success() { Ok(()) } else { Err(command_failed("it", status, &tail)) }
}
