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
use space_core::{Digest, Error, ErrorKind, Result, blocking};
use space_guest::tree;
use space_store::Draft;

use super::{Record, context::Ignored, origin, volume};
use crate::{
    ExitStatus, FileKind, Runtime, Sandbox, cache, instance::Purpose, record, settings::Settings,
};

/// How much of a failed command's output its error has.
const TAIL: usize = 4096;

pub(super) type Listener = Arc<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone, Debug, Serialize)]
pub(super) enum Step {
    Set(Settings),
    /// A shell line.
    Shell(String),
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
pub(super) struct Copy {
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

    async fn run(&self, sandbox: &Sandbox, content: Option<Digest>) -> Result<()> {
        let (files, copy) = (sandbox.fs().user("0"), self.clone());
        let is_directory =
            files.metadata(&self.to).await.is_ok_and(|to| to.kind == FileKind::Directory);
        let written = self.to.as_os_str().as_encoded_bytes();
        let into = is_directory || written.ends_with(b"/") || written.ends_with(b"/.");
        let to =
            self.name.as_ref().filter(|_| into).map_or(self.to.clone(), |name| self.to.join(name));
        let to: PathBuf = sandbox.settings().resolve(to).components().collect();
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
            Self::Shell(line) => format!("run {line}"),
            Self::Run { argv, .. } => format!("run {}", argv.join(" ")),
            Self::Copy(copy) => {
                format!("copy {}", copy.from.file_name().map_or(&*copy.from, Path::new).display())
            }
            Self::Write { to, .. } => format!("write {}", to.display()),
        };
        text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(100).collect()
    }
}

pub(super) struct Build<'a> {
    pub(super) runtime: &'a Runtime,
    pub(super) record: &'a mut Record,
    pub(super) listener: Option<Listener>,
    /// Booted for a step that is not cached. Its disk is always that of `record`.
    pub(super) sandbox: Option<Sandbox>,
    /// The working directories named since the last step, and for whom. The next step makes them.
    pub(super) workdirs: Vec<(String, Option<String>)>,
}

impl Build<'_> {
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
        self.shut_down().await.and(outcome)
    }

    async fn shut_down(&mut self) -> Result<()> {
        match self.sandbox.take() {
            Some(sandbox) => sandbox.remove().await,
            None => Ok(()),
        }
    }

    async fn step(&mut self, step: &Step, task: &str) -> Result<()> {
        let (runtime, spec) = (self.runtime, self.record.spec.clone());
        let content = if let Step::Copy(copy) = step { Some(copy.digest().await?) } else { None };
        let workdirs = std::mem::take(&mut self.workdirs);
        let key = record::digest(&(
            &workdirs,
            spec.image,
            spec.resources.disk(),
            &spec.settings,
            self.record.disk,
            step,
            content,
        ))?;
        let (volume, _turn) = (volume(key)?, runtime.turn_to_make(key).await);
        cache::mark_used(runtime, &volume);
        if runtime.0.storage.path(&volume).exists() {
            self.record.disk = Some(key);
            return self.shut_down().await;
        }

        runtime.0.progress.report(task, 0, None);
        let sandbox = match self.sandbox.clone() {
            Some(sandbox) => sandbox,
            None => {
                let booted =
                    Sandbox::start(runtime, spec.clone(), origin(runtime, self.record.disk)?)
                        .await?;
                self.sandbox.insert(booted).clone()
            }
        };
        sandbox.set_settings(spec.settings.clone());
        for (path, user) in workdirs {
            sandbox.fs().user("0").create_dir_for(path.as_ref(), user).await?;
        }
        sandbox.make_workdir().await?;
        match step {
            Step::Set(_) => {}
            Step::Shell(line) => self.execute(&mut sandbox.shell(line)).await?,
            Step::Run { argv, arguments } => {
                let arguments =
                    arguments.iter().filter(|(name, _)| !spec.settings.env.contains_key(*name));
                self.execute(sandbox.command_of(argv).envs(arguments)).await?;
            }
            Step::Copy(copy) => copy.run(&sandbox, content).await?,
            Step::Write { to, content, mode } => {
                sandbox.fs().user("0").write(to, content).await?;
                sandbox.fs().user("0").set_mode(to, mode.unwrap_or(0o644)).await?;
            }
        }
        let draft = Draft::create(&runtime.0.storage).await?;
        let path = draft.path();
        let saved = sandbox
            .in_turn(|_, instance| async move { instance.capture(&path, Purpose::Disk).await });
        draft.publish_if(saved.await, &volume).await?;
        self.record.disk = Some(key);
        // A command may change more than the disk, and the next step must not depend on that.
        if matches!(step, Step::Shell(_) | Step::Run { .. }) {
            self.shut_down().await
        } else {
            Ok(())
        }
    }

    async fn execute(&self, command: &mut crate::Command) -> Result<()> {
        let mut child = command.spawn().await?;
        let outputs = child.stdout.take().into_iter().chain(child.stderr.take());
        let (mut outputs, mut tail) =
            (stream::select_all(outputs.map(StreamExt::fuse)), Vec::new());
        while let Some(data) = outputs.try_next().await? {
            self.listener.iter().for_each(|listener| listener(&data));
            tail.extend_from_slice(&data);
            tail.drain(..tail.len().saturating_sub(TAIL));
        }
        let status = child.wait().await?;
        // A background job must not write while the disk is saved.
        child.kill().await?;
        if status.success() { Ok(()) } else { Err(failure("it", status, &tail)) }
    }
}

pub(super) fn failure(what: &str, status: ExitStatus, output: &[u8]) -> Error {
    let mut tail =
        String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL)..]).into_owned();
    tail.retain(|c| c == '\n' || !c.is_control());
    Error::new(ErrorKind::CommandFailed, format!("{what} failed ({status})\n{tail}").trim_end())
}
