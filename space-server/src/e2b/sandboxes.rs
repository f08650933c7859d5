//! E2B's calls on whole sandboxes.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use axum::{http::StatusCode, response::IntoResponse};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use space_sandbox::{
    CreateSandbox, Error, ErrorKind, Result, Role, Sandbox, SandboxInfo, Size, serve::Scope,
};

use super::{
    ENVD_VERSION, account, date,
    network::{self, Network},
    page, refuse_rest, rest, snapshots,
    terms::{E2bState, LABEL, TIMEOUT},
    unsupported,
};
use crate::{
    call::{Answer, Call, invalid, ok},
    refusal::{Refusal, json},
    route::Route,
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        rest("POST", "/v2/sandboxes", Role::Agent, create),
        rest("POST", "/sandboxes", Role::Agent, create),
        rest("GET", "/v2/sandboxes", Role::Viewer, list),
        rest("GET", "/sandboxes/{sandbox}", Role::Viewer, inspect),
        rest("DELETE", "/sandboxes/{sandbox}", Role::Agent, kill),
        rest("POST", "/v2/sandboxes/{sandbox}/connect", Role::Agent, connect),
        rest("POST", "/sandboxes/{sandbox}/connect", Role::Agent, connect),
        rest("POST", "/sandboxes/{sandbox}/resume", Role::Agent, resume),
        rest("POST", "/sandboxes/{sandbox}/timeout", Role::Agent, set_timeout),
        rest("POST", "/sandboxes/{sandbox}/pause", Role::Agent, pause),
        rest("POST", "/sandboxes/{sandbox}/fork", Role::Agent, fork),
        rest("PUT", "/sandboxes/{sandbox}/network", Role::Agent, network::update),
    ]
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Value,
    /// Its daemon always asks for the token, which every SDK sends once it has been given one.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Network,
    metadata: BTreeMap<String, String>,
    env_vars: BTreeMap<String, String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// What the other calls take.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Options {
    timeout: Option<u64>,
    memory: Option<bool>,
    count: Option<usize>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_size: Option<u32>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

async fn target(call: &Call) -> Result<(Sandbox, SandboxInfo, Options), Refusal> {
    let sandbox = call.sandbox().await?;
    let options = call.json::<Options>().await?;
    refuse_rest(&options.rest)?;
    Ok((sandbox.clone(), sandbox.inspect().await?, options))
}

fn describe(info: &SandboxInfo) -> Value {
    let terms = E2bState::of(info).unwrap_or_default();
    let mut metadata = info.labels.clone();
    metadata.retain(|key, _| !key.starts_with(LABEL));
    let is_paused = terms.is_paused(info);
    let end = info.expires.or(info.suspends).or(is_paused.then_some(info.used));
    let mut described = json!({
        "sandboxID": info.id,
        "clientID": "space",
        "templateID": terms.template,
        "alias": terms.template,
        "envdVersion": ENVD_VERSION,
        "state": if is_paused { "paused" } else { "running" },
        "startedAt": date(info.created),
        "endAt": end.map_or("9999-01-01T00:00:00Z".into(), date),
        "expiresAt": null,
        "pausedRetentionSeconds": null,
        "cpuCount": info.resources.cpus(),
        "memoryMB": info.resources.memory().as_mib(),
        "diskSizeMB": info.resources.disk().as_mib(),
        "metadata": metadata,
        "lifecycle": {
            "onTimeout": if terms.auto_pause { "pause" } else { "kill" },
            "autoResume": terms.auto_resume,
        },
    });
    network::describe(info, &mut described);
    described
}

/// With the tokens for its daemon and its ports.
async fn describe_with_tokens(call: &Call, sandbox: &Sandbox) -> Result<Value> {
    let mut described = describe(&sandbox.inspect().await?);
    let token = call.served.token(sandbox.id(), Scope::Guest).await?;
    call.server.state.guest_tokens.add(call.served.namespace(), &sandbox.id().to_string(), &token);
    described["envdAccessToken"] = token.into();
    described["trafficAccessToken"] = call.served.token(sandbox.id(), Scope::Ports).await?.into();
    Ok(described)
}

async fn create(call: Call) -> Answer {
    let request: Create = call.json().await?;
    refuse_rest(&request.rest)?;
    if request.auto_pause_memory == Some(false) {
        return Err(unsupported("a pause without memory at the timeout").into());
    } else if let Some(key) = request.metadata.keys().find(|key| key.starts_with(LABEL)) {
        return Err(invalid(format!("the metadata key {key} is reserved")).into());
    } else if request.network.allow_public_traffic && call.server.public_ports.is_none() {
        let refused =
            Error::new(ErrorKind::PermissionDenied, "this server permits no public traffic");
        return Err(refused
            .with_remedy("its operator can give `space serve --allow-public-ports`")
            .into());
    }
    let terms = E2bState {
        timeout: request.timeout.unwrap_or(TIMEOUT),
        auto_pause: request.auto_pause,
        auto_resume: request.auto_resume["enabled"] == true,
        paused: false,
        home: None,
        public: request.network.allow_public_traffic,
        template: request.template,
    };
    let runtime = call.runtime();
    let (lifetime, suspension) = terms.ends(terms.timeout);
    let access = request.network.access(request.internet)?;
    let create = runtime.sandboxes().create(snapshots::source(&runtime, &terms.template).await?);
    let create = create.durable(true).lifetime(lifetime).suspend_in(suspension);
    let create = create.label(LABEL, terms.text()).label(network::LABEL, access.label);
    let create =
        access.secrets.iter().fold(create, |it, (name, value)| it.secret(name, value.clone()));
    let create = request.metadata.into_iter().fold(create, |it, (key, value)| it.label(key, value));
    let create = request.env_vars.into_iter().fold(create, |it, (name, value)| it.env(name, value));
    let create = request.cpu_count.into_iter().fold(create, CreateSandbox::cpus);
    let create =
        request.memory.into_iter().fold(create, |it, mib| it.memory(Size::mib(mib.into())));
    let create =
        call.header("idempotency-key").into_iter().fold(create, CreateSandbox::idempotency_key);
    // An agent that names no rules gets those of its ceiling, with their secrets.
    let is_left = access.is_open && runtime.agent_name().is_some() && has_rules(&runtime).await?;
    let created = if is_left { create } else { create.policy(access.policy) }.await;
    let sandbox = created.map_err(|error| match error.kind() {
        // Harbor knows by these words that it is to wait.
        ErrorKind::QuotaExceeded => {
            error.during("the maximum number of concurrent sandboxes is reached")
        }
        _ => error,
    })?;
    for (name, value) in access.secrets {
        sandbox.secret(name).store(value).await?;
    }
    account::choose(&sandbox).await?;
    Ok(json(StatusCode::CREATED, describe_with_tokens(&call, &sandbox).await?))
}

async fn has_rules(agent: &space_sandbox::Runtime) -> Result<bool> {
    Ok(agent.agents().list().await?.values().any(|ceiling| ceiling.policy().is_some()))
}

async fn list(call: Call) -> Answer {
    // The SDKs escape each key and value twice.
    let metadata = call.query("metadata").unwrap_or_default();
    let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = form_urlencoded::parse(metadata.as_bytes());
    let metadata = Vec::from_iter(metadata.map(|(key, value)| (plain(&key), plain(&value))));
    let states = call.queries().filter(|(name, _)| name == "state").map(|(_, states)| states);
    let states = Vec::from_iter(states).join(",");
    let template = call.query("template");
    let after = call.query("startedAfter").map(|text| chrono::DateTime::parse_from_rfc3339(&text));
    let after = after.transpose().map_err(|_| invalid("startedAfter is not a time"))?;
    let all = call.runtime().sandboxes().list().await?;
    let matching = all.iter().filter_map(|info| {
        let terms = E2bState::of(info)?;
        let described = describe(info);
        (metadata.iter().all(|(key, value)| info.labels.get(key) == Some(value))
            && (states.is_empty() || states.split(',').any(|state| described["state"] == state))
            && template.as_ref().is_none_or(|name| *name == terms.template)
            && after.is_none_or(|time| info.created >= SystemTime::from(time)))
        .then_some((info.created, described))
    });
    page(&call, matching.collect(), call.query("order").is_some_and(|order| order == "asc"))
}

/// The first 2.x SDKs take the tokens from this reply when they connect. A viewer gets none.
async fn inspect(call: Call) -> Answer {
    let sandbox = call.sandbox().await?;
    match call.served.require(Role::Agent) {
        Ok(()) => ok(describe_with_tokens(&call, &sandbox).await?),
        Err(_) => ok(describe(&sandbox.inspect().await?)),
    }
}

pub(super) fn done() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn kill(call: Call) -> Answer {
    call.sandbox().await?.remove().await?;
    done()
}

/// A sandbox that E2B did not make is given no timeout.
async fn connect(call: Call) -> Answer {
    let (sandbox, info, options) = target(&call).await?;
    let seconds = options.timeout.unwrap_or(TIMEOUT);
    let end = info.expires.or(info.suspends);
    let left = end.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
    match E2bState::of(&info) {
        Some(terms) if terms.is_paused(&info) => {
            if options.memory == Some(false) {
                sandbox.stop().await?;
            }
            if options.cpu_count.or(options.memory_size).is_some() {
                let size =
                    options.memory_size.map_or(info.resources.memory(), |it| Size::mib(it.into()));
                let cpus = options.cpu_count.unwrap_or(info.resources.cpus());
                sandbox.update().cpus(cpus).memory(size).await?;
            }
            terms.resume(&sandbox, seconds).await?
        }
        Some(terms) if left.is_none_or(|left| left < Duration::from_secs(seconds)) => {
            E2bState { paused: false, ..terms }.store(&sandbox, seconds).await?
        }
        _ => {}
    }
    ok(describe_with_tokens(&call, &sandbox).await?)
}

/// The SDKs from before `connect` take a conflict to mean that it runs already.
async fn resume(call: Call) -> Answer {
    let info = call.sandbox().await?.inspect().await?;
    if !E2bState::of(&info).is_some_and(|terms| terms.is_paused(&info)) {
        return Err(Error::new(ErrorKind::Conflict, format!("{} is running", info.id)).into());
    }
    Ok((StatusCode::CREATED, connect(call).await?).into_response())
}

fn check_running(info: &SandboxInfo, kind: ErrorKind) -> Result<()> {
    match E2bState::of(info).is_some_and(|terms| terms.is_paused(info)) {
        true => Err(Error::new(kind, format!("{} is paused", info.id))),
        false => Ok(()),
    }
}

async fn set_timeout(call: Call) -> Answer {
    let (sandbox, info, options) = target(&call).await?;
    check_running(&info, ErrorKind::NotFound)?;
    let seconds = options.timeout.ok_or(invalid("the timeout is missing"))?;
    match E2bState::of(&info) {
        Some(terms) => E2bState { paused: false, ..terms }.store(&sandbox, seconds).await?,
        None => sandbox.update().lifetime(Duration::from_secs(seconds)).await?,
    }
    done()
}

async fn pause(call: Call) -> Answer {
    let (sandbox, info, options) = target(&call).await?;
    check_running(&info, ErrorKind::Conflict)?;
    // Clear the timeout first, so that it cannot fire during a slow save or after a crash. If the save
    // fails, the sandbox keeps running with no timeout, so that its state is not lost.
    if let Some(terms) = E2bState::of(&info) {
        E2bState { paused: true, ..terms }.store(&sandbox, u64::MAX).await?;
    }
    let rested = match options.memory {
        Some(false) => sandbox.stop().await,
        _ => sandbox.suspend().await,
    };
    // The SDKs take a conflict to mean that it was paused already.
    rested.map_err(|error| Refusal::from(error).with_status(StatusCode::INTERNAL_SERVER_ERROR))?;
    done()
}

async fn fork(call: Call) -> Answer {
    let (sandbox, info, options) = target(&call).await?;
    let terms = E2bState { paused: false, ..E2bState::of(&info).unwrap_or_default() };
    let (lifetime, suspension) = terms.ends(options.timeout.unwrap_or(TIMEOUT));
    let fork = sandbox.fork().durable(true).label(LABEL, terms.text());
    let mut results = Vec::new();
    for fork in
        fork.lifetime(lifetime).suspend_in(suspension).many(options.count.unwrap_or(1)).await?
    {
        results.push(match async { describe_with_tokens(&call, &fork?).await }.await {
            Ok(described) => json!({ "sandbox": described }),
            Err(error) => json!({ "error": Refusal::from(error).for_e2b() }),
        });
    }
    Ok(json(StatusCode::CREATED, results))
}
