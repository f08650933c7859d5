//! The traits to implement for another VMM, storage, state store, note store or pool, and those built in.

pub use space_core::{
    Adopt, BeforeCapture, Disk, Document, Isolation, Launch, Machine, MachineUsage, NoteStore,
    Pool, Query, Room, Salvage, Save, Shelf, StateStore, Stock, Storage, Survey, Transport, Volume,
};
pub use space_engine::pools::ByDemand;
#[cfg(feature = "btrfs")]
pub use space_store::Btrfs;
pub use space_store::{Directory, Sqlite};
#[doc(inline)]
pub use space_vmm::kit;

/// The state and the notes of one runtime, in the PostgreSQL database at `url`.
#[cfg(feature = "cluster")]
pub async fn postgres(url: &str) -> crate::Result<impl StateStore + NoteStore + use<>> {
    space_store::Postgres::connect(url).await
}
