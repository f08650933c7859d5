//! Clients' sessions. The control plane that has a client's connection keeps its row alive.

use std::time::Duration;

use space_core::Result;

use crate::{
    Postgres,
    postgres::{change, sql},
};

fn signed(ids: &[u64]) -> Vec<i64> {
    ids.iter().map(|id| id.cast_signed()).collect()
}

impl Postgres {
    /// Opens sessions, or keeps them open.
    pub async fn renew_sessions(&self, ids: &[u64], lease: Duration) -> Result<()> {
        let renew = "INSERT INTO space.sessions (id, expires) SELECT unnest($1), now() + make_interval(secs => $2)
            ON CONFLICT (id) DO UPDATE SET expires = EXCLUDED.expires";
        change!(self, renew, signed(ids), lease.as_secs_f64()).await.map(drop)
    }

    /// Gives a session that is open a new lease, and says whether it was.
    pub async fn resume_session(&self, id: u64, lease: Duration) -> Result<bool> {
        let resume =
            "UPDATE space.sessions SET expires = now() + make_interval(secs => $2) WHERE id = $1";
        Ok(change!(self, resume, id.cast_signed(), lease.as_secs_f64()).await? > 0)
    }

    /// Notes that a session may hold something on this node, and says whether it is open.
    pub async fn join_session(&self, id: u64) -> Result<bool> {
        let join = "UPDATE space.sessions SET nodes = array_remove(nodes, $2) || $2 WHERE id = $1";
        Ok(change!(self, join, id.cast_signed(), &self.writer).await? > 0)
    }

    /// Those of these sessions that have ended.
    pub async fn ended_sessions(&self, ids: &[u64]) -> Result<Vec<u64>> {
        let ended = "SELECT known FROM unnest($1) AS known
            WHERE NOT EXISTS (SELECT FROM space.sessions WHERE id = known)";
        let ended: Vec<(i64,)> = sql!(self, ended, signed(ids)).await?;
        Ok(ended.into_iter().map(|(id,)| id.cast_unsigned()).collect())
    }

    /// Ends a session, and gives the URLs of the nodes on which it may hold something.
    pub async fn end_session(&self, id: u64) -> Result<Vec<String>> {
        let end = "WITH ended AS (DELETE FROM space.sessions WHERE id = $1 RETURNING nodes)
            SELECT url FROM space.nodes, ended WHERE id = ANY (ended.nodes) AND url IS NOT NULL AND expires > now()";
        Ok(sql!(self, end, id.cast_signed()).await?.into_iter().map(|(url,)| url).collect())
    }
}
