//! Chooses a node for a sandbox.

use space_core::{Error, ErrorKind, IsolationInfo, Result, SandboxId, Size, random};

use super::{
    NodeRow,
    nodes::{node, signed},
};
use crate::{
    Postgres,
    postgres::{change, sql},
};

/// How many sandboxes one pass places at most.
const BATCH: i64 = 256;
/// Score bonuses for having the checkpoint and for each cache hit, added to the free memory fraction.
const NEAR: f64 = 0.5;
const WARM: f64 = 0.25;
/// Keeps control planes that choose at the same moment from all choosing alike.
const JITTER: f64 = 0.02;

/// What a sandbox needs of a node, and what would make it start sooner.
#[derive(Clone, Debug, Default)]
pub struct PlacementRequest {
    /// Its memory.
    pub memory: u64,
    /// The backend that took its memory snapshot. The node must be compatible with that.
    pub needs: Option<IsolationInfo>,
    /// The node that has its checkpoint.
    pub near: Option<String>,
    /// Cache keys of its image, booted template and pool. Nodes that have them are preferred.
    pub likes: Vec<String>,
    /// The nodes that have refused it.
    pub avoid: Vec<String>,
}

/// What a pass of the control plane did.
#[derive(Debug, Default, PartialEq)]
pub struct PlacementRound {
    /// How many sandboxes it gave to a node.
    pub placed: usize,
    /// How many no node had room for.
    pub waiting: usize,
}

/// How far a node is from the one that saved some memory. Only the node can tell whether another
/// version of the VMM restores that. A newer host kernel often does, and an older one seldom.
fn distance(node: &IsolationInfo, saved: &IsolationInfo) -> (bool, u8) {
    let kernel = match node.kernel_series().zip(saved.kernel_series()) {
        Some((now, then)) if now > then => 1,
        Some((now, then)) if now < then => 2,
        _ => 0,
    };
    (node.version != saved.version, kernel)
}

/// The eligible nodes, best first, each with how many of the request's preferred volumes and pools it has.
fn rank(
    request: &PlacementRequest,
    nodes: Vec<(NodeRow, i64)>,
    mut jitter: impl FnMut() -> f64,
) -> Result<Vec<NodeRow>> {
    let mut nodes = nodes;
    nodes.retain(|(node, _)| node.is_live && !node.draining && node.url.is_some());
    if nodes.is_empty() {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "the cluster has no node that takes sandboxes",
        ));
    }
    if let Some(needs) = &request.needs {
        nodes.retain(|(node, _)| node.isolation.is_like(needs));
        if nodes.is_empty() {
            let flags = if needs.cpu_flags.is_empty() { "" } else { " with all its flags" };
            let message =
                format!("no node runs {needs} on {:?}{flags}, which saved its memory", needs.cpu);
            return Err(Error::new(ErrorKind::Incompatible, message)
                .with_remedy("add one, or start from its disk with `cold_boot` or `stop`"));
        }
        let closest = nodes.iter().map(|(node, _)| distance(&node.isolation, needs)).min();
        nodes.retain(|(node, _)| Some(distance(&node.isolation, needs)) == closest);
    }
    let score = |(node, likes): (NodeRow, i64)| {
        let free = node.memory.as_bytes().saturating_sub(node.used.as_bytes());
        let share = free.checked_sub(request.memory)? as f64 / node.memory.as_bytes().max(1) as f64;
        let near = if request.near.as_ref() == Some(&node.id) { NEAR } else { 0.0 };
        let score = share + near + WARM * likes as f64 + JITTER * jitter();
        (!request.avoid.contains(&node.id)).then_some((score, node))
    };
    let mut scored: Vec<_> = nodes.into_iter().filter_map(score).collect();
    scored.sort_by(|one, other| other.0.total_cmp(&one.0));
    Ok(scored.into_iter().map(|(_, node)| node).collect())
}

impl Postgres {
    /// The nodes that seem to have room for `request`, best first.
    async fn candidates(&self, request: &PlacementRequest) -> Result<Vec<NodeRow>> {
        let list = "SELECT id, name, url, isolation, memory, used, draining, expires > now(),
                (SELECT count(*) FROM unnest($1) AS liked WHERE liked = ANY (has)) FROM space.nodes";
        let row = |(a, b, c, d, e, f, g, h, likes)| Some((node((a, b, c, d, e, f, g, h))?, likes));
        let nodes = sql!(self, list, &request.likes).await?.into_iter().filter_map(row);
        let nodes = nodes.filter(|(node, _)| self.required.check(node).is_ok()).collect();
        rank(request, nodes, || f64::from(random::<1>()[0]) / 255.0)
    }

    /// What a sandbox needs, and whether that includes a VM, if it is on `node`.
    async fn needs_of(
        &self,
        id: SandboxId,
        node: Option<&str>,
    ) -> Result<Option<(PlacementRequest, bool)>> {
        let find = "SELECT memory, needs, last_node, mentions, has_vm FROM space.sandboxes
            WHERE id = $1 AND node IS NOT DISTINCT FROM $2";
        type Row = (i64, Option<String>, Option<String>, Vec<String>, bool);
        let found: Option<Row> = sql!(self, find, id.to_string(), node).await?.pop();
        Ok(found.map(|(memory, needs, near, likes, has_vm)| {
            let memory = memory.cast_unsigned();
            let needs = needs.and_then(|needs| serde_json::from_str(&needs).ok());
            (PlacementRequest { memory, needs, near, likes, avoid: Vec::new() }, has_vm)
        }))
    }

    /// The node that a sandbox of this node would go to now, if any could run it. No room is reserved.
    pub async fn destination(&self, id: SandboxId) -> Result<Option<String>> {
        let Some((request, _)) = self.needs_of(id, self.writer.as_deref()).await? else {
            return Ok(None);
        };
        let request = PlacementRequest { avoid: Vec::from_iter(self.writer.clone()), ..request };
        Ok(self.candidates(&request).await?.into_iter().next().map(|node| node.id))
    }

    /// Counts `request` against the best node that has room, and gives that node. If there is a
    /// `sandbox`, and no node has it, it is that node's from now on.
    pub async fn choose(
        &self,
        request: &PlacementRequest,
        sandbox: Option<SandboxId>,
    ) -> Result<NodeRow> {
        // The rows count too, as a node's own forks and wakes are not in `used` until it renews.
        // Bump the generation far ahead, to fence delayed writes from an earlier placement on the same node.
        let take = "WITH taken AS (UPDATE space.nodes SET used = greatest(used, sum) + $2
                FROM (SELECT sum(memory) FROM space.sandboxes WHERE node = $1 AND has_vm) AS now
                WHERE id = $1 AND NOT draining AND ($2 = 0 OR greatest(used, sum) + $2 <= memory) RETURNING id),
            given AS (UPDATE space.sandboxes s
                SET node = taken.id, arrived = false, moves = moves + 1, generation = generation + 1000
                FROM taken WHERE s.id = $3 AND node IS NULL)
            SELECT id FROM taken";
        let memory = Size::bytes(request.memory);
        let id = sandbox.map(|id| id.to_string());
        for node in self.candidates(request).await? {
            let taken: Vec<(String,)> = sql!(self, take, &node.id, signed(memory), &id).await?;
            if !taken.is_empty() {
                return Ok(node);
            }
        }
        Err(Error::new(ErrorKind::HostFull, format!("no node has room for {memory}"))
            .with_remedy("suspend or remove a sandbox, add a node, or create with `wait`"))
    }

    /// Releases the memory that was reserved on a node for a sandbox that did not start.
    pub async fn refund(&self, node: &str, request: &PlacementRequest) -> Result<()> {
        let refund = "UPDATE space.nodes SET used = greatest(used - $2,
            (SELECT coalesce(sum(memory), 0) FROM space.sandboxes WHERE node = $1 AND has_vm)) WHERE id = $1";
        change!(self, refund, node, signed(Size::bytes(request.memory))).await.map(drop)
    }

    /// Assigns an unplaced sandbox to a node not in `avoid`. If it needs no VM, or a caller `asked` for it,
    /// it may go to a node that cannot run it, so that it can still be modified.
    pub async fn place(&self, id: SandboxId, avoid: &[String], asked: bool) -> Result<()> {
        let Some((request, has_vm)) = self.needs_of(id, None).await? else { return Ok(()) };
        let request = PlacementRequest { avoid: avoid.into(), ..request };
        match self.choose(&request, Some(id)).await {
            Err(error) if is_refusal(&error) && avoid.is_empty() && (asked || !has_vm) => self
                .choose(&PlacementRequest { memory: 0, needs: None, ..request }, Some(id))
                .await
                .map(drop),
            chosen => chosen.map(drop),
        }
    }

    /// Places the sandboxes that need a node and have none. It reads no other.
    pub async fn reconcile(&self) -> Result<PlacementRound> {
        // Postpone them first, so that control planes split the work and no sandbox blocks the rest.
        let due =
            "UPDATE space.sandboxes SET due = now() + interval '5 seconds' WHERE id = ANY (ARRAY(
                SELECT id FROM space.sandboxes WHERE node IS NULL AND due <= now()
                ORDER BY due LIMIT $1 FOR UPDATE SKIP LOCKED))
            RETURNING id";
        let (due, mut pass): (Vec<(String,)>, _) =
            (sql!(self, due, BATCH).await?, PlacementRound::default());
        for (id,) in due {
            match self.place(id.parse()?, &[], false).await {
                Ok(()) => pass.placed += 1,
                Err(error) if is_refusal(&error) => pass.waiting += 1,
                Err(error) => return Err(error),
            }
        }
        Ok(pass)
    }
}

fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::HostFull | ErrorKind::Incompatible)
}

#[cfg(test)]
mod tests {
    use space_core::IsolationLevel;

    use super::*;

    fn backend(cpu: &str, version: &str) -> IsolationInfo {
        let mut info = IsolationInfo::new("firecracker", version, IsolationLevel::Hardware);
        info.cpu = cpu.into();
        info
    }

    fn host(id: &str, used: u64, isolation: IsolationInfo) -> NodeRow {
        let (id, name, url) = (id.into(), id.into(), Some(String::new()));
        let memory = Size::gib(100);
        let used = Size::gib(used);
        NodeRow {
            id,
            name,
            url,
            isolation,
            walls: Vec::new(),
            memory,
            used,
            draining: false,
            is_live: true,
        }
    }

    #[test]
    fn a_node_needs_room_and_the_right_backend_and_is_liked_for_what_it_has() {
        let usual = || backend("amd", "1");
        let nodes = vec![
            (host("empty", 0, usual()), 0),
            (host("warm", 20, usual()), 1),
            (host("busy", 40, usual()), 0),
            (host("full", 99, usual()), 2),
            (host("intel", 10, backend("intel", "1")), 0),
            (host("newer", 15, backend("amd", "2")), 0),
            (NodeRow { draining: true, ..host("draining", 0, usual()) }, 2),
            (NodeRow { is_live: false, ..host("silent", 0, usual()) }, 2),
        ];
        let order = |request: PlacementRequest| {
            let ranked =
                rank(&PlacementRequest { memory: 2 << 30, ..request }, nodes.clone(), || 0.0);
            ranked
                .map(|it| Vec::from_iter(it.into_iter().map(|it| it.id)).join(" "))
                .map_err(|it| it.kind())
        };
        let needing =
            |needs| PlacementRequest { needs: Some(needs), ..PlacementRequest::default() };
        assert_eq!(order(PlacementRequest::default()).unwrap(), "warm empty intel newer busy");
        assert_eq!(order(needing(usual())).unwrap(), "warm empty busy");
        assert_eq!(
            order(PlacementRequest { near: Some("busy".into()), ..needing(usual()) }).unwrap(),
            "busy warm empty"
        );
        assert_eq!(
            order(PlacementRequest { avoid: vec!["warm".into()], ..needing(usual()) }).unwrap(),
            "empty busy"
        );
        assert_eq!(order(needing(backend("amd", "0"))).unwrap(), "warm empty newer busy");
        assert_eq!(order(needing(backend("arm", "1"))), Err(ErrorKind::Incompatible));
        assert_eq!(
            rank(&PlacementRequest::default(), Vec::new(), || 0.0).unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    }

    #[test]
    fn memory_goes_to_a_node_with_its_flags_and_the_closest_kernel() {
        let on = |kernel: &str, flags: &str| {
            let mut info = backend("intel", "1");
            (info.host_kernel, info.cpu_flags) = (kernel.into(), flags.into());
            info
        };
        let mut nodes = vec![
            (host("masked", 0, on("6.1.0-9-amd64", "aes")), 0),
            (host("older", 10, on("5.15.0", "aes avx2")), 0),
            (host("newer", 20, on("6.12.3", "aes avx2")), 0),
            (host("patched", 30, on("6.1.7-amd64", "aes avx2 pku")), 0),
        ];
        let request = PlacementRequest {
            needs: Some(on("6.1.0-9-amd64", "aes avx2")),
            ..PlacementRequest::default()
        };
        for best in ["patched", "newer", "older"] {
            let ranked = rank(&request, nodes.clone(), || 0.0).unwrap();
            assert_eq!(Vec::from_iter(ranked.iter().map(|it| &*it.id)), [best]);
            nodes.pop();
        }
        assert_eq!(rank(&request, nodes, || 0.0).unwrap_err().kind(), ErrorKind::Incompatible);
    }
}
