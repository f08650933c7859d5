//! The commands that ask something of the runtime.

use std::net::Ipv4Addr;

use futures::StreamExt;
use serde_json::json;
use space_sandbox::{Bucket, ChangeKind, Quota, Result, Runtime, Sandbox, SandboxInfo, Sent};

use crate::{
    access, agent, approvals,
    arguments::{self, Request},
    copy,
    create::{self, moment},
    key, note,
    output::{self, Output, date, plain, print, table},
    pool, process,
    sizes::size,
    template, tree, workspace,
};

/// Performs a request, and then tells what has happened to its sandbox, such as a restart.
pub(crate) async fn perform(runtime: &Runtime, request: Request, output: &Output) -> Result<u8> {
    let names = request.sandboxes();
    let outcome = dispatch(runtime, request, output).await;
    for name in names {
        if let Ok(sandbox) = runtime.sandboxes().get(&name).await {
            output.notices(&sandbox).await;
        }
    }
    outcome
}

async fn dispatch(runtime: &Runtime, request: Request, output: &Output) -> Result<u8> {
    let sandboxes = runtime.sandboxes();
    let get = async |name: &str| sandboxes.get(name).await;
    let change =
        async |name: &str,
               change: &dyn for<'a> Fn(
            &'a Sandbox,
        )
            -> futures::future::LocalBoxFuture<'a, Result<()>>| {
            let sandbox = get(name).await?;
            change(&sandbox).await?;
            sandbox.inspect().await.map(|info| output.show(&info, ""))
        };
    let sent = |sent: Sent| {
        output
            .show(&sent, format!("{}: sent {:.1} MB", sent.name, sent.size.as_bytes() as f64 / 1e6))
    };
    match request {
        Request::Run { .. } | Request::Mcp { .. } => unreachable!("the caller performs these"),
        Request::Exec { name, settings, exec } => {
            let sandbox = get(&name).await?;
            output.notices(&sandbox).await;
            return process::execute(runtime, &sandbox, settings, exec, output, false).await;
        }
        Request::Attach { name, process, streams } => {
            return process::attach(&get(&name).await?, process, streams, output).await;
        }
        Request::Ps { name } => process::list(&get(&name).await?, output).await?,
        Request::Template(action) => {
            template::perform(&runtime.templates(), action, output).await?
        }
        Request::Pool(action) => pool::perform(&runtime.pools(), action, output).await?,
        Request::Create { source, create } => {
            create.durable(runtime, sandboxes.create(source), output).await?
        }
        Request::Import { file, create } => {
            create.durable(runtime, sandboxes.import(file), output).await?
        }
        Request::Pull { pushed, bucket, create } => {
            create
                .durable(
                    runtime,
                    sandboxes.pull(&Bucket::new(bucket).options_from_env(), pushed),
                    output,
                )
                .await?
        }
        Request::Export { name, file } => sent(get(&name).await?.export(file).await?),
        Request::Push { name, bucket } => {
            sent(get(&name).await?.push(&Bucket::new(bucket).options_from_env()).await?)
        }
        Request::Cp { from, to } => copy::copy(runtime, &from, &to, output).await?,
        Request::Forward { name, port: (host, port) } => {
            let forward = get(&name).await?.forward((Ipv4Addr::LOCALHOST, host), port).await?;
            output.show(&json!({ "address": forward.local_addr() }), forward.local_addr());
            std::future::pending().await
        }
        Request::Browser { name } => {
            let devtools = get(&name).await?.browser().await?;
            output.show(&json!({ "url": devtools.url() }), devtools.url());
            std::future::pending().await
        }
        Request::Ls { label } => {
            let mut all = sandboxes.list().await?;
            all.retain(|info| label.iter().all(|(key, value)| info.labels.get(key) == Some(value)));
            output.show(
                &all,
                table(
                    ["NAME", "STATE", "CPUS", "MEMORY", "DISK", "CREATED", "LABELS"],
                    all.iter().map(row),
                ),
            );
        }
        Request::Inspect { name } => {
            let info = json!(get(&name).await?.inspect().await?);
            output.show(&info, format!("{info:#}"));
        }
        Request::Update { name, sizes, choices, remove_label } => {
            let sandbox = get(&name).await?;
            create::update(&sandbox, sizes, choices, remove_label).await?;
            output.show(&sandbox.inspect().await?, "");
        }
        Request::Rm { names, force } => {
            let remove = async |name: &String| {
                if let Ok(checkpoint) = name.parse() {
                    return runtime.checkpoints().remove(checkpoint).await.map(|()| None);
                }
                let sandbox = get(name).await?;
                if !force {
                    output.notices(&sandbox).await;
                }
                let removal = if force { sandbox.removal().force() } else { sandbox.removal() };
                let removed = removal.await?;
                output.about(&sandbox, &removed);
                Ok(removed.pending)
            };
            let removed = futures::future::join_all(names.iter().map(remove)).await;
            let pending: Vec<_> =
                removed.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
            output.show(&json!({ "removed": names, "pending": pending }), "");
        }
        Request::Pause { name } => change(&name, &|it| Box::pin(it.pause())).await?,
        Request::Resume { name } => change(&name, &|it| Box::pin(it.resume())).await?,
        Request::Suspend { name } => change(&name, &|it| Box::pin(it.suspend())).await?,
        Request::Node(action) => crate::cluster::perform(&runtime.nodes(), action, output).await?,
        Request::Relocate { name } => change(&name, &|it| Box::pin(it.relocate())).await?,
        Request::Stop { name } => change(&name, &|it| Box::pin(it.stop())).await?,
        Request::Checkpoint { name, label, disk_only } => {
            let take = label
                .into_iter()
                .fold(get(&name).await?.checkpoint(), |take, label| take.label(label));
            let checkpoint = if disk_only { take.disk_only() } else { take }.await?;
            output.show(&checkpoint, checkpoint.id());
        }
        Request::Timeline { name } => tree::show(runtime, name, output).await?,
        Request::Changes { from, to } => {
            let kind = |kind| match kind {
                ChangeKind::Created => "created",
                ChangeKind::Removed => "removed",
                _ => "modified",
            };
            let changes = runtime.checkpoints().changes(from, to).await?;
            let changes: Vec<_> = changes
                .iter()
                .map(|change| (kind(change.kind), change.path.to_string_lossy()))
                .collect();
            let lines: Vec<_> =
                changes.iter().map(|(kind, path)| format!("{kind:9}{}", plain(path))).collect();
            output.show(
                &changes
                    .iter()
                    .map(|(kind, path)| json!({ "kind": kind, "path": path }))
                    .collect::<Vec<_>>(),
                lines.join("\n"),
            );
        }
        Request::Rewind { name, checkpoint, ago, discard } => {
            let sandbox = get(&name).await?;
            let rewind =
                sandbox.rewind(moment(checkpoint, ago).expect("one of the two is required"));
            let rewound = if discard { rewind.discard() } else { rewind }.report().await?;
            output.about(&sandbox, &rewound);
            let undo = rewound.undo.as_ref().map(|undo| undo.id().to_string());
            output.show(&rewound, undo.unwrap_or_default());
        }
        Request::Fork(options) => {
            create::fork(&get(&options.original).await?, options, output).await?
        }
        Request::Policy(action) => access::policy(runtime, action, output).await?,
        Request::Secret(action) => access::secret(runtime, action, output).await?,
        Request::Audit { name, last } => access::audit(runtime, name, last, output).await?,
        Request::Approvals { action } => approvals::perform(runtime, action, output).await?,
        Request::Workspace(action) => {
            return workspace::manage(&runtime.workspaces(), action, output).await;
        }
        Request::Work(action) => return workspace::work(runtime, action, output).await,
        Request::Note(action) => note::perform(&runtime.notes(), action, output).await?,
        Request::Agent(action) => agent::manage(&runtime.agents(), action, output).await?,
        Request::Handoff(options) => agent::hand_off(runtime, options, output).await?,
        Request::Events => {
            let mut events = runtime.events().await?;
            while let Some(event) = events.next().await {
                match event {
                    Err(gap) if gap.kind() == space_sandbox::ErrorKind::Lagged => {
                        output::remark(gap)
                    }
                    event => print(json!(event?)),
                }
            }
        }
        Request::Key(action) => key::manage(&runtime.keys(), action, output).await?,
        Request::Token(options) => key::token(runtime, options, output).await?,
        Request::Quota(options) => quota(runtime, options, output).await?,
    }
    Ok(0)
}

fn row(info: &SandboxInfo) -> [String; 7] {
    let size = info.resources;
    let labels = info.labels.iter().map(|(key, value)| format!("{key}={value}"));
    [
        output::name(info),
        match info.pause_reason {
            Some(_) => format!("{} (disk full)", info.state),
            None => info.state.to_string(),
        },
        size.cpus().to_string(),
        size.memory().to_string(),
        size.disk().to_string(),
        date(info.created),
        labels.collect::<Vec<_>>().join(" "),
    ]
}

async fn quota(runtime: &Runtime, options: arguments::Quota, output: &Output) -> Result<()> {
    let before = runtime.quota().await?;
    let mut quota = size!(if options.reset { Quota::default() } else { before }, options.sizes);
    quota = options.sandboxes.into_iter().fold(quota, Quota::sandboxes);
    quota = options.checkpoints.into_iter().fold(quota, Quota::checkpoints);
    if quota != before {
        runtime.set_quota(quota).await?;
    }
    let [sandboxes, cpus, checkpoints] = [quota.sandboxes, quota.cpus, quota.checkpoints]
        .map(|most| most.map(|most| most.to_string()));
    let [memory, disk] = [quota.memory, quota.disk].map(|most| most.map(|most| most.to_string()));
    let row = [sandboxes, cpus, memory, disk, checkpoints].map(|most| most.unwrap_or("any".into()));
    output.show(&quota, table(["SANDBOXES", "CPUS", "MEMORY", "DISK", "CHECKPOINTS"], [row]));
    Ok(())
}
