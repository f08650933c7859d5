//! The options that give a VM its size.

use clap::Args;
use space_sandbox::Size;

#[derive(Debug, Args)]
pub(crate) struct Sizes {
    /// The number of processors
    #[arg(long, value_name = "N")]
    pub(crate) cpus: Option<u32>,
    /// The memory, such as 512M
    #[arg(long, value_name = "SIZE")]
    pub(crate) memory: Option<Size>,
    /// The writable disk, such as 4G
    #[arg(long, value_name = "SIZE")]
    pub(crate) disk: Option<Size>,
}

/// Gives a builder what `Sizes` has.
macro_rules! size {
    ($builder:expr, $sizes:expr) => {{
        let builder = $sizes.cpus.into_iter().fold($builder, |it, cpus| it.cpus(cpus));
        let builder = $sizes.memory.into_iter().fold(builder, |it, memory| it.memory(memory));
        $sizes.disk.into_iter().fold(builder, |it, disk| it.disk(disk))
    }};
}
pub(crate) use size;
