//! Where SPACE keeps disks, memory and root filesystems.
//!
//! [`open`] picks a [`Storage`] for a home directory. [`Images`] turns archives into the read-only
//! filesystems that VMs share. [`Sqlite`] keeps desired state, and a [`transfer`] moves files.

#[cfg(feature = "btrfs")]
mod ballast;
#[cfg(feature = "btrfs")]
mod btrfs;
#[cfg(feature = "btrfs")]
mod btrfs_space;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "btrfs")]
mod defragment;
mod directory;
mod draft;
mod extents;
#[cfg(feature = "postgres")]
pub mod fleet;
mod image;
mod layers;
#[cfg(feature = "btrfs")]
mod loop_image;
mod mkfs;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "btrfs")]
mod reservation;
mod seal;
mod sparse;
mod sqlite;
pub mod transfer;

use std::{path::Path, sync::Arc};

#[cfg(feature = "btrfs")]
pub use btrfs::Btrfs;
pub use directory::Directory;
pub use draft::Draft;
pub use image::{CacheUser, Config, Image, Images};
pub use layers::LayeredDisk;
pub use mkfs::make_disk;
#[cfg(feature = "postgres")]
pub use postgres::Postgres;
pub use seal::Key;
use space_core::{Context, Error, ErrorKind, Result, Room, Size, Storage};
pub use sparse::{checksum, data_within};
pub use sqlite::Sqlite;

/// Opens the storage that `home` has. A new home gets Btrfs if it lies on Btrfs or if the host has
/// what a loop image needs, and a plain directory if not. This blocks.
pub fn open(home: &Path) -> Result<Arc<dyn Storage>> {
    std::fs::create_dir_all(home).context(|| format!("cannot create {}", home.display()))?;
    let directory = home.join("storage");
    let image = home.join("storage.btrfs");
    #[cfg(feature = "btrfs")]
    if image.exists() {
        return Ok(Arc::new(Btrfs::mount(&image)?));
    } else if btrfs::holds(home) {
        return Ok(Arc::new(Btrfs::open(&directory)?));
    } else if !directory.exists() {
        let Err(lack) = loop_image::check_host() else {
            // The choice is permanent, so do not fall back to a directory on what may be a transient error.
            let remedy = format!("for a plain directory instead, make {}", directory.display());
            return Ok(Arc::new(Btrfs::create(&image, None).map_err(|it| it.with_remedy(remedy))?));
        };
        tracing::info!(%lack, "using a plain directory, not Btrfs");
    }
    if image.exists() {
        let message = format!("{} needs the feature `btrfs`", image.display());
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(Arc::new(Directory::open(&directory)?))
}

/// The free space of the filesystem that has `file`. What only root may use does not count.
pub fn room_of(file: &std::fs::File) -> std::io::Result<Room> {
    let stat = rustix::fs::fstatvfs(file)?;
    let [free, capacity] = [stat.f_bavail, stat.f_blocks].map(|it| Size::bytes(it * stat.f_frsize));
    Ok(Room::new(free, capacity))
}

/// Each thing that storage in `home` needs, and what was found or what is wrong. This blocks.
pub fn inspect(home: &Path) -> Vec<(&'static str, Result<String>)> {
    vec![("mke2fs", mkfs::version("mke2fs")), ("storage", predict_storage(home))]
}

/// What [`open`] would choose.
fn predict_storage(home: &Path) -> Result<String> {
    let plain = |why: String, remedy: &str| {
        let message = format!("a plain directory, where copies may be slow and large: {why}");
        Err(Error::new(ErrorKind::HostSetup, message).with_remedy(remedy))
    };
    #[cfg(feature = "btrfs")]
    if home.ancestors().find(|path| path.exists()).is_some_and(btrfs::holds) {
        Ok("Btrfs".into())
    } else if home.join("storage").exists() {
        plain(format!("{} has one already", home.display()), "use a new home, on Btrfs or as root")
    } else if let Err(error) = loop_image::check_host() {
        plain(error.message().into(), error.remedy().unwrap_or_default())
    } else {
        Ok("Btrfs, in a loop image".into())
    }
    #[cfg(not(feature = "btrfs"))]
    plain(format!("{} cannot use Btrfs", home.display()), "build with the feature `btrfs`")
}
