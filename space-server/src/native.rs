//! The runtime's operations as HTTP, and the streams that `Runtime::connect` needs.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::{Map, Value, json};
use space_api::{
    Pending,
    http::{self, Notice},
};
use space_sandbox::{Error, ErrorKind, Event, Role, serve::Served};

use crate::{
    call::{Answer, Call, ok},
    lines::{self, HEARTBEAT_INTERVAL, KIND, line},
    lists::{self, Selection},
    query,
    route::{About, Done, Need, Route},
};

/// A client that is further behind misses progress and output, but never the reply.
const MAX_NOTICES: usize = 1024;

pub(crate) fn routes() -> Vec<Route> {
    let operation = |it: &'static space_api::Route| {
        let route =
            Route::new(it.method, it.path, Need::Key(it.role), move |call| perform(it, call));
        let about = About::json(it.name, it.about, it.request, it.reply);
        let route = route.about(if is_list(it) { about.in_pages() } else { about });
        match it.name {
            "AwaitQuestions" => route.endless().helping_to_drain(),
            "ListApprovals" | "AnswerApproval" | "ProvideSecret" | "EndSession" => {
                route.helping_to_drain()
            }
            _ => route,
        }
    };
    let streams = [
        Route::new("POST", http::SESSIONS, Need::Key(Role::Viewer), session).about(About::other(
            "OpenSession",
            "Opens a session, whose id is in the first line. It lasts as long as the response. A cluster resumes the one that the header names.",
            http::NOTICES,
        )),
        Route::new("GET", http::EVENTS, Need::Key(Role::Viewer), events).about(
            About::of::<Done, Event>("WatchEvents", "Gives a line for each event from now on.").in_lines(),
        ),
        Route::new("GET", http::CHANNEL, Need::Key(Role::Agent), channel).about(About::other(
            "OpenChannel",
            "Wakes a sandbox, and upgrades to the protocol of its guest.",
            "application/octet-stream",
        )),
    ];
    space_api::routes().map(operation).chain(streams.map(Route::endless)).collect()
}

/// The agents are an object, and searches and audit logs have an order and a limit of their own.
fn is_list(route: &space_api::Route) -> bool {
    route.name == "GetTimeline" || route.name.starts_with("List") && route.name != "ListAgents"
}

async fn perform(route: &'static space_api::Route, call: Call) -> Answer {
    let mut fields: Map<String, Value> = call.json().await?;
    let mut selection = None;
    if call.head.uri.query().is_some() {
        selection = is_list(route).then(|| Selection::of(&call, route.reply)).transpose()?;
        let own =
            call.queries().filter(|(name, _)| !is_list(route) || !lists::FIELDS.contains(&&**name));
        fields.extend(query::fields(route.request, own));
    }
    fields.extend(call.path.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
    respond(call, move |served| {
        Box::pin(async move {
            let reply = served.perform(route, fields.into()).await?;
            selection.into_iter().try_fold(reply, |reply, it| it.apply(reply))
        })
    })
    .await
}

/// Answers with what `perform` gives, after lines of progress if the client accepts those.
pub(crate) async fn respond(call: Call, perform: impl FnOnce(Served) -> Pending<Value>) -> Answer {
    if !call.header("accept").is_some_and(|accepted| accepted.contains(http::NOTICES)) {
        return ok(perform(call.served).await?);
    }
    let (sender, mut notices) = tokio::sync::mpsc::channel(MAX_NOTICES);
    let served = call.served.clone().reporting_to(move |notice| drop(sender.try_send(notice)));
    let mut reply = perform(served);
    // An operation with nothing to report gets its own status, and takes one write.
    let first = tokio::select! {
        biased;
        Some(notice) = notices.recv() => notice,
        reply = &mut reply => match notices.try_recv() {
            Err(_) => return Ok(([KIND], line(&Notice::Result(reply?))).into_response()),
            Ok(first) => {
                let rest = std::iter::from_fn(move || notices.try_recv().ok());
                return Ok(lines(stream::iter([first].into_iter().chain(rest).chain([notice(reply)]))));
            }
        },
    };
    // It goes on while a client does not read, and is dropped when one hangs up.
    let (reply, handle) = futures::FutureExt::remote_handle(async move {
        tokio::select! {
            reply = reply => reply,
            () = call.served.lapsed() => Err(crate::call::lapsed()),
        }
    });
    tokio::spawn(reply);
    let rest = stream::unfold(Some((notices, handle)), async |state| {
        let (mut notices, mut reply) = state?;
        tokio::select! {
            biased;
            Some(notice) = notices.recv() => Some((notice, Some((notices, reply)))),
            reply = &mut reply => Some((notice(reply), None)),
        }
    });
    Ok(lines(stream::iter([first]).chain(rest)))
}

async fn session(Call { server, served, .. }: Call) -> Answer {
    let (id, open) = server.state.sessions.clone().open(&served).await?;
    let left = async move { (served.closed().await, open) };
    let pulse = stream::repeat(())
        .then(|()| tokio::time::sleep(HEARTBEAT_INTERVAL))
        .map(|()| "\n".to_owned());
    let lines = stream::iter([line(&Notice::Result(json!({ "session": id })))])
        .chain(pulse)
        .take_until(left);
    Ok(lines::respond(lines))
}

async fn events(call: Call) -> Answer {
    Ok(lines(call.served.events().await?.map(|event| notice(event.map(|event| json!(event))))))
}

async fn channel(mut call: Call) -> Answer {
    call.sandbox().await?;
    let upgrade = call.head.extensions.remove::<OnUpgrade>();
    let upgrade = upgrade.filter(|_| call.header("upgrade") == Some(http::PROTOCOL));
    let upgrade = upgrade.ok_or_else(|| {
        Error::new(
            ErrorKind::Incompatible,
            format!("this route upgrades to {} only", http::PROTOCOL),
        )
    })?;
    let (vm, relay) = call.served.channel(call.part("sandbox")).await?;
    let relay = async move { relay(Box::new(TokioIo::new(upgrade.await.ok()?))).await.ok() };
    tokio::spawn(async move {
        tokio::select! {
            _ = relay => {}
            () = call.served.lapsed() => {}
        }
    });
    let headers = [("connection", "upgrade"), ("upgrade", http::PROTOCOL), (http::VM, &vm)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

fn notice(outcome: Result<Value, Error>) -> Notice {
    outcome.map_or_else(Notice::Error, Notice::Result)
}

fn lines(notices: impl Stream<Item = Notice> + Send + 'static) -> Response {
    lines::respond(notices.map(|notice| line(&notice)))
}
