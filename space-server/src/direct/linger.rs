//! Reads on in a request that was refused before its end.
//!
//! A client that is still sending would otherwise get a broken pipe, and might never read the reason.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use futures::{StreamExt, stream};

/// How long the client has to read the response, and to stop.
const PATIENCE: Duration = Duration::from_secs(5);

struct Unread(Option<BodyDataStream>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some((mut rest, tasks)) =
            self.0.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            let discard = async move { while let Some(Ok(_)) = rest.next().await {} };
            tasks.spawn(tokio::time::timeout(PATIENCE, discard));
        }
    }
}

pub(super) fn lingering(body: Body) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::from_stream(stream::unfold(Unread(Some(body.into_data_stream())), async |mut unread| {
        match unread.0.as_mut()?.next().await {
            Some(data) => Some((data, unread)),
            None => unread.0.take().and(None),
        }
    }))
}
