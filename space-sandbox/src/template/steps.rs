//! Runs a build's steps in a VM, and caches the disk after each by all that led to it.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use sha2::{Digest as _, Sha256};
use space_core::{Digest, Error, ErrorKind, Result, blocking};
use space_guest::tree;
use space_store::Draft;

use super::{Record, context::Ignored, volume};
use crate::{
    FileKind,
    call::Target,
    engine::{
        Caller, cache,
        instance::{Instance, Purpose},
        service::{TAIL, failure},
    },
    settings::Settings,
    stored,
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
        let (copy, mut hasher) = (self.clone(), Hasher(Sha256::new()));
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
        let (files, copy) = (guest.fs().user("0"), self.clone());
        let is_directory =
            files.metadata(&self.to).await.is_ok_and(|to| to.kind == FileKind::Directory);
        let written = self.to.as_os_str().as_encoded_bytes();
        let into = is_directory || written.ends_with(b"/") || written.ends_with(b"/.");
        let to =
            self.name.as_ref().filter(|_| into).map_or(self.to.clone(), |name| self.to.join(name));
        let to: PathBuf = settings.resolve(to).components().collect();
        let directory = to.parent().filter(|_| self.name.is_some()).unwrap_or(&to);
        files.create_dir_for(directory, self.owner.clone()).await?;
        files
            .unpack(&to, self.owner.clone(), self.mode, move |output| copy.pack(output, true))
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
    pub(super) caller: &'a Caller,
    pub(super) gate: &'a std::sync::Arc<space_net::Gate>,
    pub(super) record: &'a mut Record,
    /// Booted for a step that is not cached. Its disk is always that of `record`.
    pub(super) vm: Option<Instance>,
    /// The working directories named since the last step, and for whom. The next step makes them.
    pub(super) workdirs: Vec<(String, Option<String>)>,
}

impl Builder<'_> {
    pub(super) async fn run(mut self, steps: Vec<Step>) -> Result<()> {
        let count = steps.iter().filter(|step| !matches!(step, Step::Set(_))).count();
        let all = async {
            let mut number = 0;
            for step in steps {
                if let Step::Set(settings) = step {
                    let (has_workdir, now) =
                        (settings.workdir.is_some(), &mut self.record.spec.settings);
                    now.apply(settings)?;
                    self.workdirs.extend(
                        now.workdir
                            .clone()
                            .filter(|_| has_workdir)
                            .map(|path| (path, now.user.clone())),
                    );
                } else {
                    number += 1;
                    let task = format!("step {number} of {count}, {}", step.describe());
                    self.step(&step, &task).await.map_err(|error| error.during(task))?;
                }
            }
            Ok(())
        };
        let outcome = all.await;
        self.shut_down().await;
        outcome
    }

    async fn shut_down(&mut self) {
        if let Some(vm) = self.vm.take() {
            vm.stop(Error::new(ErrorKind::Interrupted, "the step is done")).await;
        }
    }

    async fn step(&mut self, step: &Step, task: &str) -> Result<()> {
        let (caller, spec) = (self.caller, self.record.spec.clone());
        let content = if let Step::Copy(copy) = step { Some(copy.digest().await?) } else { None };
        let workdirs = std::mem::take(&mut self.workdirs);
        let key = stored::digest(&(
            &workdirs,
            spec.image,
            spec.resources.disk(),
            &spec.settings,
            self.record.disk,
            // A step may make a private key, which is not for another tenant to get.
            &caller.namespace,
            self.record.scope(),
            step,
            content,
        ))?;
        let (volume, _turn) = (volume(key)?, caller.turn_to_make(key).await);
        cache::mark_used(caller, &volume).await;
        if caller.storage.path(&volume).exists() {
            self.record.disk = Some(key);
            self.shut_down().await;
            return Ok(());
        }

        caller.progress.report(task, 0, None);
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => self.record.start(caller, self.gate, &spec).await?,
        };
        let vm = &*self.vm.insert(vm);
        let guest = vm.with(&spec.settings);
        for (path, user) in workdirs {
            guest.fs().user("0").create_dir_for(path.as_ref(), user).await?;
        }
        guest.make_workdir(&spec.settings).await?;
        match step {
            Step::Set(_) => {}
            Step::Shell(line) => Self::execute(caller, &mut guest.shell(line)).await?,
            Step::ShellAs { user, line } => {
                Self::execute(caller, guest.shell(line).user(user)).await?
            }
            Step::Run { argv, arguments } => {
                let arguments =
                    arguments.iter().filter(|(name, _)| !spec.settings.env.contains_key(*name));
                Self::execute(caller, guest.command_of(argv).envs(arguments)).await?;
            }
            Step::Copy(copy) => copy.run(&guest, &spec.settings, content).await?,
            Step::Write { to, content, mode } => {
                guest.fs().user("0").write(to, content).await?;
                guest.fs().user("0").set_mode(to, mode.unwrap_or(0o644)).await?;
            }
        }
        let draft = Draft::create(&caller.storage).await?;
        let saved = vm.capture(&draft.path(), Purpose::Disk).await;
        draft.publish_if(saved, &volume).await?;
        self.record.disk = Some(key);
        // A command may change more than the disk, and the next step must not depend on that.
        if matches!(step, Step::Shell(_) | Step::ShellAs { .. } | Step::Run { .. }) {
            self.shut_down().await;
        }
        Ok(())
    }

    async fn execute(caller: &Caller, command: &mut crate::Command) -> Result<()> {
        let mut child = command.spawn().await?;
        let outputs = child.stdout.take().into_iter().chain(child.stderr.take());
        let (mut outputs, mut tail) =
            (stream::select_all(outputs.map(StreamExt::fuse)), Vec::new());
        while let Some(data) = outputs.try_next().await? {
            caller.output.iter().for_each(|listener| listener(&data));
            tail.extend_from_slice(&data);
            tail.drain(..tail.len().saturating_sub(TAIL));
        }
        let status = child.wait().await?;
        // A background job must not write while the disk is saved.
        child.kill().await?;
        if status.success() { Ok(()) } else { Err(failure("it", status, &tail)) }
    }
}
