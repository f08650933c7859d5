//! Keeps a home from filling the host's disk, and its guests safe when something else does.
//!
//! `watch` follows the free space, and pauses the guests that write while there is too little.
//! `reclaim` frees room, at the cost of the cache and then of automatic checkpoints. `cache` knows
//! which cached volumes are still needed.

mod cache;
mod reclaim;
mod watch;

pub(crate) use cache::CacheKeeper;
pub(crate) use reclaim::Reclaimer;
pub(crate) use watch::DiskWatch;
