//! Turns a single-stage Dockerfile into build steps.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use parse_dockerfile::{
    Command, Flag, HealthcheckArguments, Instruction, RunInstruction, Source, UnescapedString,
};
use space_api::settings::Settings;
use space_core::{Context as _, Error, ErrorKind, Name, Result};

use super::{
    context::{Context, read_text},
    steps::{Copy, Step},
    words::{Used, Words},
};
use crate::record::Startup;

const MAX_SIZE: u64 = 1 << 20;
pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const ARCHIVES: [&str; 7] = [".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".txz", ".tar.zst"];

type Variables = BTreeMap<String, String>;

pub(crate) struct Dockerfile {
    path: PathBuf,
    text: String,
    context: Context,
    given: Variables,
    from: String,
}

impl Dockerfile {
    /// Reads the file and checks all that does not depend on the image. This blocks.
    pub(crate) fn read(path: PathBuf, context: Option<PathBuf>, given: Variables) -> Result<Self> {
        let invalid = |why: String| Error::new(ErrorKind::InvalidInput, why).during(path.display());
        if path.metadata().context(|| path.display())?.len() > MAX_SIZE {
            return Err(invalid("it is over the limit of 1 MiB".into()));
        }
        let text = read_text(&path).context(|| path.display())?;
        let context =
            Context::open(&context.unwrap_or_else(|| path.with_file_name("."))).map_err(invalid)?;
        let mut dockerfile = Self { path, text, context, given, from: String::new() };
        dockerfile.from = dockerfile.translate(None)?.from.unwrap_or_default();
        Ok(dockerfile)
    }

    /// What `FROM` names: a template other than the one that is being built, or else a registry's
    /// image, and never a file of the host.
    pub(super) fn source(&self, building: &str, exists: impl Fn(&Name) -> bool) -> String {
        let is_template =
            self.from != building && self.from.parse().is_ok_and(|name| exists(&name));
        if is_template || self.from == "scratch" {
            self.from.clone()
        } else {
            format!("docker://{}", self.from)
        }
    }

    pub(crate) fn plan(&self, image: &Settings, startup: &mut Startup) -> Result<Vec<Step>> {
        let plan = self.translate(Some(image))?;
        if plan.command.is_some() || plan.has_entrypoint {
            let start =
                [plan.settings.entrypoint.unwrap_or_default(), plan.command.unwrap_or_default()]
                    .concat();
            startup.start = Some(start).filter(|start| !start.is_empty());
        }
        startup.ready = plan.ready.unwrap_or(startup.ready.take());
        Ok(plan.steps)
    }

    fn translate(&self, image: Option<&Settings>) -> Result<Plan<'_>> {
        let invalid =
            |why: String| Error::new(ErrorKind::InvalidInput, why).during(self.path.display());
        let parsed =
            parse_dockerfile::parse(&self.text).map_err(|error| invalid(error.to_string()))?;
        let (steps, from, global, arguments, command, ready, has_entrypoint) = Default::default();
        let escape =
            parsed.parser_directives.escape.as_ref().map_or('\\', |escape| escape.value.value);
        let settings = image.cloned().unwrap_or_default();
        let mut plan = Plan {
            file: self,
            escape,
            settings,
            steps,
            from,
            global,
            arguments,
            command,
            ready,
            has_entrypoint,
            used: Used::default(),
        };
        for instruction in &parsed.instructions {
            let (kind, why) = match plan.add(instruction) {
                Err(Fault::Unsupported(what)) => {
                    (ErrorKind::Unsupported, format!("{what} is not supported"))
                }
                // Until the image is known, its variables are missing.
                Err(Fault::Invalid(why)) if image.is_some() || plan.from.is_none() => {
                    (ErrorKind::InvalidInput, why)
                }
                _ => continue,
            };
            let line = self.text[..start_of(instruction)].matches('\n').count() + 1;
            return Err(
                Error::new(kind, why).during(format!("{}, line {line}", self.path.display()))
            );
        }
        Ok(plan)
    }
}

fn start_of(instruction: &Instruction<'_>) -> usize {
    let keyword = match instruction {
        Instruction::Add(it) => &it.add,
        Instruction::Arg(it) => &it.arg,
        Instruction::Copy(it) => &it.copy,
        Instruction::Env(it) => &it.env,
        Instruction::From(it) => &it.from,
        Instruction::Onbuild(it) => &it.onbuild,
        Instruction::Run(it) => &it.run,
        Instruction::User(it) => &it.user,
        Instruction::Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

enum Fault {
    Unsupported(String),
    Invalid(String),
}

impl From<String> for Fault {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

fn unsupported<T>(what: impl Into<String>) -> Result<T, Fault> {
    Err(Fault::Unsupported(what.into()))
}

struct Plan<'a> {
    file: &'a Dockerfile,
    escape: char,
    settings: Settings,
    steps: Vec<Step>,
    from: Option<String>,
    /// The `ARG`s before `FROM`.
    global: Variables,
    arguments: Variables,
    command: Option<Vec<String>>,
    /// `Some(None)` turns off the check of the template that this one is built on.
    ready: Option<Option<Vec<String>>>,
    has_entrypoint: bool,
    used: Used,
}

impl Plan<'_> {
    fn words(&self) -> Words {
        let mut variables = self.arguments.clone();
        if self.from.is_some() {
            variables.insert("PATH".into(), PATH.into());
            variables.extend(self.settings.env.clone());
        }
        Words { escape: self.escape, variables, used: self.used.clone() }
    }

    fn set(&mut self, settings: Settings) -> Result<(), Fault> {
        self.settings.apply(settings.clone()).map_err(|error| error.to_string())?;
        self.steps.push(Step::Set(settings));
        Ok(())
    }

    fn add(&mut self, instruction: &Instruction<'_>) -> Result<(), Fault> {
        let words = self.words();
        let none = Settings::default();
        match instruction {
            Instruction::From(_) if self.from.is_some() => return unsupported("a second FROM"),
            Instruction::From(from) => {
                self.from = Some(words.expand(&from.image.value)?);
                self.global = std::mem::take(&mut self.arguments);
                let platform = |flag: &&Flag<'_>| {
                    let value = flag.value.as_ref().map_or("", |value| &value.value);
                    flag.name.value == "platform"
                        && (value.contains('$') || value.starts_with("linux/amd64"))
                };
                if let Some(flag) = from.options.iter().find(|flag| !platform(flag)) {
                    return unsupported(format!("FROM {}", &self.file.text[flag.span()]));
                }
            }
            Instruction::Arg(arg) => {
                for word in words.split(&arg.arguments.value)? {
                    let (name, default) = word
                        .split_once('=')
                        .map_or((&*word, None), |(name, value)| (name, Some(value)));
                    let built_in = [
                        ("TARGETARCH", "amd64"),
                        ("TARGETOS", "linux"),
                        ("TARGETPLATFORM", "linux/amd64"),
                    ];
                    let built_in = built_in
                        .into_iter()
                        .find_map(|(known, value)| (known == name).then_some(value));
                    let inherited = self.global.get(name).map(String::as_str).or(built_in);
                    let value =
                        self.file.given.get(name).map(String::as_str).or(default).or(inherited);
                    self.used.add(value.unwrap_or_default())?;
                    self.arguments.extend(value.map(|value| (name.to_owned(), value.to_owned())));
                }
            }
            Instruction::Env(env) => {
                self.set(Settings { env: variables(&words, &env.arguments.value)?, ..none })?
            }
            Instruction::User(it) => {
                self.set(Settings { user: Some(words.expand(&it.arguments.value)?), ..none })?
            }
            Instruction::Workdir(it) => {
                self.set(Settings { workdir: Some(words.expand(&it.arguments.value)?), ..none })?
            }
            Instruction::Shell(shell) => {
                self.set(Settings { shell: Some(strings(&shell.arguments)), ..none })?
            }
            Instruction::Run(run) => self.run(run)?,
            Instruction::Copy(it) => {
                self.copy("COPY", &it.options, &it.src, words.expand(&it.dest.value)?)?
            }
            Instruction::Add(it) => {
                self.copy("ADD", &it.options, &it.src, words.expand(&it.dest.value)?)?
            }
            Instruction::Cmd(cmd) => self.command = Some(self.argv(&cmd.arguments)?),
            Instruction::Entrypoint(it) => {
                self.has_entrypoint = true;
                self.set(Settings { entrypoint: Some(self.argv(&it.arguments)?), ..none })?;
            }
            Instruction::Healthcheck(check) => {
                self.ready = match &check.arguments {
                    HealthcheckArguments::Cmd { arguments, .. } => {
                        Some(Some(self.argv(arguments)?))
                    }
                    _ => Some(None),
                };
            }
            // Every port can be reached, and the whole disk is kept.
            Instruction::Expose(_) | Instruction::Volume(_) => {}
            Instruction::Label(_) | Instruction::Maintainer(_) | Instruction::Stopsignal(_) => {}
            Instruction::Onbuild(_) => return unsupported("ONBUILD"),
            other => return unsupported(format!("{other:.40?}")),
        }
        Ok(())
    }

    fn argv(&self, command: &Command<'_>) -> Result<Vec<String>, Fault> {
        match command {
            Command::Exec(words) => Ok(strings(&words.value)),
            Command::Shell(text) => self.in_shell(self.join_lines(text.value)),
            _ => unsupported("this form of command"),
        }
    }

    fn in_shell(&self, line: String) -> Result<Vec<String>, Fault> {
        self.settings.shell.iter().flatten().try_for_each(|word| self.used.add(word))?;
        Ok([self.settings.shell(), vec![line]].concat())
    }

    /// Removes line continuations, and the blank lines and comments between them.
    fn join_lines(&self, text: &str) -> String {
        let lines = text.lines().enumerate();
        let lines = lines.filter(|(n, line)| {
            *n == 0 || !(line.trim().is_empty() || line.trim_start().starts_with('#'))
        });
        lines
            .map(|(_, line)| line.trim_end().strip_suffix(self.escape).unwrap_or(line))
            .collect::<String>()
            .trim()
            .into()
    }

    fn run(&mut self, run: &RunInstruction<'_>) -> Result<(), Fault> {
        if let Some(flag) = run.options.first() {
            return unsupported(format!("RUN --{}", flag.name.value));
        }
        let argv = match (&run.here_docs[..], &run.arguments) {
            ([], command) => self.argv(command)?,
            ([script], Command::Shell(line))
                if line.value.trim().is_empty() && !script.value.starts_with("#!") =>
            {
                self.in_shell(script.value.to_string())?
            }
            _ => return unsupported("a here-document in RUN that is not the whole shell script"),
        };
        self.arguments.iter().flat_map(<[_; 2]>::from).try_for_each(|it| self.used.add(it))?;
        self.steps.push(Step::Run { argv, arguments: self.arguments.clone() });
        Ok(())
    }

    fn copy(
        &mut self,
        verb: &str,
        flags: &[Flag<'_>],
        sources: &[Source<'_>],
        to: String,
    ) -> Result<(), Fault> {
        let words = self.words();
        let mut copy =
            Copy { to: (&to).into(), ignored: self.file.context.0.clone(), ..Copy::default() };
        for flag in flags {
            let value = words.expand(flag.value.as_ref().map_or("", |value| &value.value))?;
            match &*flag.name.value {
                "chown" => {
                    copy.owner = Some(if value.parse::<u32>().is_ok() {
                        format!("{value}:{value}")
                    } else {
                        value
                    })
                }
                "chmod" => {
                    copy.mode = Some(
                        u32::from_str_radix(&value, 8)
                            .or_else(|_| unsupported("a --chmod that is not octal"))?,
                    )
                }
                "link" => {}
                other => return unsupported(format!("{verb} --{other}")),
            }
        }
        let mut found = Vec::new();
        for source in sources {
            match source {
                Source::Path(path)
                    if verb == "ADD"
                        && (path.value.contains("://") || path.value.starts_with("git@")) =>
                {
                    return unsupported("ADD from a URL");
                }
                Source::Path(path) => {
                    found.extend(self.file.context.find(&words.expand(&path.value)?)?)
                }
                Source::HereDoc(document)
                    if sources.len() == 1 && !to.ends_with('/') && copy.owner.is_none() =>
                {
                    let content = if document.expand {
                        words.substitute(&document.value)?
                    } else {
                        document.value.to_string()
                    };
                    self.steps.push(Step::Write { to: copy.to, content, mode: copy.mode });
                    return Ok(());
                }
                _ => {
                    return unsupported(format!(
                        "a here-document in {verb} with --chown, other sources or no file name"
                    ));
                }
            }
        }
        if found.is_empty() {
            return Err("no file in the context matches".to_owned().into());
        } else if found.len() > 1 {
            copy.to = Path::new(&to).join("");
        }
        for (from, name) in found {
            if verb == "ADD"
                && ARCHIVES.iter().any(|suffix| name.to_string_lossy().ends_with(suffix))
            {
                return unsupported("ADD of an archive");
            }
            copy.owner.iter().chain([&to]).try_for_each(|text| self.used.add(text))?;
            self.steps.push(Step::Copy(Copy {
                name: (!from.is_dir()).then_some(name),
                from,
                ..copy.clone()
            }));
        }
        Ok(())
    }
}

fn strings(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

/// `NAME=VALUE ...`, or the older `NAME VALUE`.
fn variables(words: &Words, text: &str) -> Result<Variables, String> {
    if let Some((name, value)) =
        text.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('='))
    {
        return Ok([(name.to_owned(), words.expand(value.trim())?)].into());
    }
    let pair = |word: String| match word.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(format!("{word:?} is not NAME=VALUE")),
    };
    words.split(text)?.into_iter().map(pair).collect()
}
