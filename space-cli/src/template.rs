//! `space template`.

use std::io::Write;

use serde_json::json;
use space_sandbox::{BuildTemplate, Result, Template, Templates};

use crate::{
    access::permit,
    arguments::{Build, TemplateAction},
    output::{Output, table},
    progress::Reporter,
    sizes::size,
};

pub(crate) async fn perform(
    templates: &Templates,
    action: TemplateAction,
    output: &Output,
) -> Result<()> {
    match action {
        TemplateAction::Build(options) => {
            let template = build(templates, *options, output.reporter.clone())?.await?;
            output.show(&template, template.name());
        }
        TemplateAction::Ls => {
            let all = templates.list().await?;
            output.show(
                &all,
                table(["NAME", "IMAGE", "CPUS", "MEMORY", "DISK"], all.iter().map(row)),
            );
        }
        TemplateAction::Rm { name } => {
            templates.remove(&name).await?;
            output.show(&json!({ "removed": [name] }), "");
        }
        TemplateAction::Prune => {
            let removed = templates.prune().await?;
            output
                .show(&json!({ "removed": removed }), format!("removed {removed} from the cache"));
        }
    }
    Ok(())
}

fn build(templates: &Templates, options: Build, reporter: Reporter) -> Result<BuildTemplate> {
    let mut build = templates.build(options.name).on_output(move |output| {
        reporter.clear();
        let _ = std::io::stderr().write_all(output);
    });
    build = options.from.into_iter().fold(build, BuildTemplate::image);
    build = options.pull.into_iter().fold(build, BuildTemplate::pull);
    build = options.dockerfile.into_iter().fold(build, BuildTemplate::dockerfile);
    build = options.context.into_iter().fold(build, BuildTemplate::context);
    build = options
        .build_arg
        .into_iter()
        .fold(build, |build, (name, value)| build.build_arg(name, value));
    build = options.run.into_iter().fold(build, BuildTemplate::run);
    build = if options.browser { build.browser() } else { build };
    build = options.start.into_iter().fold(build, BuildTemplate::start);
    build = options.ready.into_iter().fold(build, BuildTemplate::ready);
    build = options.ready_timeout.into_iter().fold(build, BuildTemplate::ready_timeout);
    build = options.after_restore.into_iter().fold(build, BuildTemplate::after_restore);
    Ok(permit!(size!(build, options.sizes), options.access))
}

fn row(template: &Template) -> [String; 5] {
    let image = template.image().hex();
    let size = template.resources();
    [
        template.name().into(),
        format!("{image:.12}"),
        size.cpus().to_string(),
        size.memory().to_string(),
        size.disk().to_string(),
    ]
}
