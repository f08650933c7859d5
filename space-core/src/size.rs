use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

const UNITS: [(&str, u32); 4] = [("T", 40), ("G", 30), ("M", 20), ("K", 10)];

/// An amount of memory or disk. It parses from `512M`, `4GiB` or `1.5 gb`, all in powers of 1024.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "A number of bytes.")]
pub struct Size(u64);

impl Size {
    /// So many bytes.
    pub const fn bytes(count: u64) -> Self {
        Self(count)
    }

    /// So many mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// So many gibibytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The size in bytes.
    pub const fn as_bytes(self) -> u64 {
        self.0
    }

    /// The size in whole mebibytes.
    pub const fn as_mib(self) -> u64 {
        self.0 >> 20
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, shift)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((unit, shift)) => write!(f, "{} {unit}iB", self.0 >> shift),
            None => write!(f, "{} B", self.0),
        }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(&text.trim().to_ascii_uppercase()).ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a size"))
                .with_remedy("write a number and a unit, such as 512M or 4G")
        })
    }
}

fn parse(text: &str) -> Option<Size> {
    // A bare number is refused: 512 means bytes to Docker and mebibytes to QEMU.
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let shift = match unit {
        "B" => 0,
        _ => {
            UNITS
                .iter()
                .find(|(u, _)| matches!(unit.strip_prefix(u), Some("" | "B" | "I" | "IB")))?
                .1
        }
    };
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(1 << shift)? / scale).try_into().ok().map(Size)
}

/// The processors, memory and writable disk of a VM. The default is 1, 512 MiB and 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Unchecked")]
pub struct Resources {
    cpus: u32,
    memory: Size,
    disk: Size,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct Unchecked {
    cpus: u32,
    memory: Size,
    disk: Size,
}

impl TryFrom<Unchecked> for Resources {
    type Error = Error;

    fn try_from(read: Unchecked) -> Result<Self> {
        Self::new(read.cpus, read.memory, read.disk)
    }
}

impl Default for Resources {
    fn default() -> Self {
        Self { cpus: 1, memory: Size::mib(512), disk: Size::gib(4) }
    }
}

impl Resources {
    /// Checks the limits: 1 to 32 CPUs, 128 MiB to 256 GiB of memory, 64 MiB to 4 TiB of disk.
    /// Sizes are rounded up to 2 MiB.
    pub fn new(cpus: u32, memory: Size, disk: Size) -> Result<Self> {
        within("CPUs", cpus, 1, 32)?;
        within("memory", memory, Size::mib(128), Size::gib(256))?;
        within("disk", disk, Size::mib(64), Size::gib(4096))?;
        let round = |size: Size| Size(size.0.next_multiple_of(2 << 20));
        Ok(Self { cpus, memory: round(memory), disk: round(disk) })
    }

    /// The number of virtual processors.
    pub fn cpus(&self) -> u32 {
        self.cpus
    }

    /// The guest's memory.
    pub fn memory(&self) -> Size {
        self.memory
    }

    /// The size of the writable disk, which does not count the image.
    pub fn disk(&self) -> Size {
        self.disk
    }
}

fn within<T: Ord + fmt::Display>(what: &str, value: T, least: T, most: T) -> Result<()> {
    if least <= value && value <= most {
        return Ok(());
    }
    let message = format!("{what}: {value} is outside the range of {least} to {most}");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for text in ["1536M", "1536m", " 1536 MiB ", "1536mb", "1.5G", "1572864k"] {
            assert_eq!(text.parse::<Size>().unwrap(), Size::mib(1536), "{text}");
        }
        for text in ["", "512", "M", "-1G", "1,5G", "1.2.3G", "4X", "99999999999T", "1e3M"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn resources_name_the_limit() {
        let error = Resources::new(1, Size::mib(16), Size::gib(1)).unwrap_err();
        assert_eq!(error.message(), "memory: 16 MiB is outside the range of 128 MiB to 256 GiB");
        let error = Resources::new(0, Size::mib(128), Size::gib(1)).unwrap_err();
        assert_eq!(error.message(), "CPUs: 0 is outside the range of 1 to 32");
        assert_eq!(Resources::new(1, Size::mib(129), Size::gib(1)).unwrap().memory().as_mib(), 130);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_printed_size_parses_back(count: u64, shift in 0..48u32) {
            let size = Size::bytes(count << shift);
            prop_assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
        }
    }
}
