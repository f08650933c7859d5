//! `space template`.

use std::io::Write;

use serde_json::{Value, json};
use space_sandbox::{BuildTemplate, Result, RuntimeBuilder, Template, Templates};

use crate::{
    arguments::{Build, TemplateAction},
    print,
    progress::Reporter,
};

pub(crate) async fn perform(
    builder: RuntimeBuilder,
    action: TemplateAction,
    reporter: &Reporter,
    json: bool,
) -> Result<u8> {
    let runtime = builder.setup().await?.open().await?;
    let templates = runtime.templates();
    let work = async {
        match action {
            TemplateAction::Build(options) => {
                let template = build(&templates, *options, reporter.clone()).await?;
                reporter.clear();
                if json { print(describe(&template)) } else { print(template.name()) }
            }
            TemplateAction::Ls if json => {
                print(templates.list().await?.iter().map(describe).collect::<Value>())
            }
            TemplateAction::Ls => list(&templates.list().await?),
            TemplateAction::Rm { name } => templates.remove(&name).await?,
            TemplateAction::Prune => match templates.prune().await? {
                removed if json => print(json!({ "removed": removed })),
                removed => print(format_args!("removed {removed} from the cache")),
            },
        }
        Ok(0)
    };
    crate::interruptible(runtime.clone(), work).await
}

fn build(templates: &Templates, options: Build, reporter: Reporter) -> BuildTemplate {
    let mut build = templates.build(options.name).on_output(move |output| {
        reporter.clear();
        let _ = std::io::stderr().write_all(output);
    });
    build = options.from.into_iter().fold(build, BuildTemplate::image);
    build = options.dockerfile.into_iter().fold(build, BuildTemplate::dockerfile);
    build = options.context.into_iter().fold(build, BuildTemplate::context);
    build = options
        .build_arg
        .into_iter()
        .fold(build, |build, (name, value)| build.build_arg(name, value));
    build = options.run.into_iter().fold(build, BuildTemplate::run);
    build = options.start.into_iter().fold(build, BuildTemplate::start);
    build = options.ready.into_iter().fold(build, BuildTemplate::ready);
    build = options.ready_timeout.into_iter().fold(build, BuildTemplate::ready_timeout);
    build = options.sizes.cpus.into_iter().fold(build, BuildTemplate::cpus);
    build = options.sizes.memory.into_iter().fold(build, BuildTemplate::memory);
    options.sizes.disk.into_iter().fold(build, BuildTemplate::disk)
}

fn describe(template: &Template) -> Value {
    json!({ "name": template.name(), "image": template.image(), "resources": template.resources() })
}

fn list(templates: &[Template]) {
    let width = templates.iter().map(|template| template.name().len()).fold(4, usize::max);
    print(format_args!("{:width$}  {:12}  CPUS  {:9}  DISK", "NAME", "IMAGE", "MEMORY"));
    for template in templates {
        let (name, image, size) = (template.name(), template.image().hex(), template.resources());
        let (cpus, memory, disk) = (size.cpus(), size.memory().to_string(), size.disk());
        print(format_args!("{name:width$}  {image:.12}  {cpus:<4}  {memory:9}  {disk}"));
    }
}
