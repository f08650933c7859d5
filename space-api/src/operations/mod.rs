//! What an operation is, and how one is performed from Rust or from JSON.

#[macro_use]
mod macros;
mod service;
mod table;
mod wrapping;

use std::{any::Any, fmt, sync::Arc};

use schemars::{Schema, SchemaGenerator};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
pub use service::{Relay, SandboxCount, Service};
use space_core::{Error, ErrorKind, Result, Role};
pub use table::{ClusterRequest, HostRequest, MetadataRequest, RuntimeRequest, op, routes};

use self::wrapping::Wrapping;
use crate::{Caller, Pending};

/// One row of the table, as a type.
pub trait Operation: 'static {
    /// What it is given.
    type Request: Serialize + DeserializeOwned + Clone + fmt::Debug + Send + Sync;
    /// What it returns.
    type Reply: Serialize + DeserializeOwned + Send;
    /// The rest of its row.
    const ROUTE: &Route;

    /// Calls the `service` method for this operation's group, with no role check. Use [`perform`].
    fn dispatch(
        service: Arc<dyn Service>,
        caller: Caller,
        request: Self::Request,
    ) -> Pending<Reply>;
}

/// Has `service` perform an operation, if the caller's role permits it.
pub async fn perform<O: Operation>(
    service: Arc<dyn Service>,
    caller: Caller,
    request: O::Request,
) -> Result<O::Reply> {
    caller.require(O::ROUTE.role)?;
    let Reply(reply) = O::dispatch(service, caller, request).await?;
    Ok(*reply.downcast().expect("a service answers the call that it was given"))
}

/// What becomes of an operation whose caller goes away, or whose runtime closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// It runs to its end once it has begun, and closing waits for it.
    Finish,
    /// It ends when its caller goes, or the runtime closes.
    Abort,
    /// It runs to its end, and works on a closed runtime too.
    Always,
}

/// Which node a control plane sends an operation to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The node that has the sandbox. One that has no node is given one.
    Owner,
    /// The same, but if that node has no room to wake the sandbox, the sandbox moves first.
    OwnerWithRoom,
    /// The same as `Owner`, but it is no error if the sandbox is gone.
    OwnerIfAny,
    /// Any node. The same name in the path leads to the same node, which has that thing cached.
    AnyNode,
    /// Every node is asked, and the first reply that is not `NotFound` or `Unavailable` is used.
    WhicheverKnows,
    /// Every node is asked, and the control plane has code that merges the replies.
    EveryNode,
    /// The best node for a new sandbox, which the control plane has code to choose.
    Scheduled,
    /// Not supported in a cluster, because it names a file on the host.
    SingleHost,
}

/// An operation over HTTP. Its request is a JSON object, some of whose fields are in the path.
#[derive(Debug)]
pub struct Route {
    /// Such as `GET`.
    pub method: &'static str,
    /// With the names of fields in braces.
    pub path: &'static str,
    /// What generated clients call it.
    pub name: &'static str,
    /// What it does.
    pub about: &'static str,
    /// The least role that may perform it.
    pub role: Role,
    /// What becomes of it if its caller goes away.
    pub completion: Completion,
    /// Describes its request, as an object with properties.
    pub request: fn(&mut SchemaGenerator) -> Schema,
    /// Describes its reply.
    pub reply: fn(&mut SchemaGenerator) -> Schema,
    wrapping: Wrapping,
    perform: fn(Arc<dyn Service>, Caller, Value) -> Pending<Value>,
    decode_reply: fn(Value) -> Result<Reply>,
}

impl Route {
    /// As [`perform`], with the bodies of the HTTP request and response.
    pub fn perform(
        &self,
        service: Arc<dyn Service>,
        caller: Caller,
        body: Value,
    ) -> Pending<Value> {
        (self.perform)(service, caller, body)
    }

    /// The first field that its path names, such as `sandbox`.
    pub fn subject(&self) -> Option<&'static str> {
        self.path.split(['{', '}']).nth(1)
    }

    /// The result that the body of a response carries.
    pub fn unwrap_reply(&self, body: Value) -> Value {
        self.wrapping.open(body)
    }

    /// Reads a result that another runtime has given.
    pub fn decode_reply(&self, result: Value) -> Result<Reply> {
        (self.decode_reply)(result)
    }
}

/// A request that waits for its answer.
#[derive(Debug)]
pub struct Call<O: Operation> {
    /// What was asked.
    pub request: O::Request,
}

impl<O: Operation> Call<O> {
    /// Answers it with the result of `handler`, which must be of this operation's type.
    pub fn answer<F>(self, handler: impl FnOnce(O::Request) -> F) -> Pending<Reply>
    where
        F: Future<Output = Result<O::Reply>> + Send + 'static,
    {
        let reply = handler(self.request);
        Box::pin(futures::TryFutureExt::map_ok(reply, |reply| Reply(Box::new(reply))))
    }
}

/// The answer to a [`Call`].
#[derive(Debug)]
pub struct Reply(Box<dyn Any + Send>);

/// Matches on a request, and [answers](Call::answer) each variant with an async expression.
///
/// Arms after `else` are ordinary ones.
#[macro_export]
macro_rules! answer {
    (
        match $request:ident as $group:ident { $($name:ident($pattern:pat) => $reply:expr,)* }
        $(else { $($rest:tt)* })?
    ) => {
        match $request {
            $($group::$name(call) => call.answer(|$pattern| async move { $reply }),)*
            $($($rest)*)?
        }
    };
}

fn perform_json<O: Operation>(
    service: Arc<dyn Service>,
    caller: Caller,
    body: Value,
) -> Pending<Value> {
    Box::pin(async move {
        let invalid =
            |error| Error::new(ErrorKind::InvalidInput, "the request is wrong").caused_by(error);
        let request = serde_json::from_value(body).map_err(invalid)?;
        let reply = perform::<O>(service, caller, request).await?;
        Ok(O::ROUTE.wrapping.wrap(serde_json::to_value(reply).map_err(std::io::Error::from)?))
    })
}

fn decode_reply<O: Operation>(result: Value) -> Result<Reply> {
    Ok(Reply(Box::new(decode::<O::Reply>(result)?)))
}

/// A request as JSON.
pub fn encode(request: &impl Serialize) -> Result<Value> {
    serde_json::to_value(request).map_err(|error| {
        Error::new(ErrorKind::InvalidInput, "the request cannot be sent").caused_by(error)
    })
}

/// Reads the reply of another runtime.
pub fn decode<T: DeserializeOwned>(reply: Value) -> Result<T> {
    serde_json::from_value(reply).map_err(|error| {
        Error::new(ErrorKind::Incompatible, "the runtime's reply cannot be read").caused_by(error)
    })
}
