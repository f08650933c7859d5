//! Little-endian numbers at fixed offsets, as both filesystems store them.

pub(crate) trait Fields {
    fn array_at<const N: usize>(&self, at: usize) -> [u8; N];
    fn put(&mut self, at: usize, bytes: &[u8]);

    fn u16_at(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.array_at(at))
    }

    fn u32_at(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array_at(at))
    }

    fn u64_at(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.array_at(at))
    }

    /// A number whose halves are stored apart.
    fn halves_at(&self, low: usize, high: usize) -> u32 {
        u32::from(self.u16_at(low)) | u32::from(self.u16_at(high)) << 16
    }

    fn set_u16(&mut self, at: usize, value: u16) {
        self.put(at, &value.to_le_bytes());
    }

    fn set_u32(&mut self, at: usize, value: u32) {
        self.put(at, &value.to_le_bytes());
    }

    fn set_halves(&mut self, low: usize, high: usize, value: u32) {
        self.put(low, &value.to_le_bytes()[..2]);
        self.put(high, &value.to_le_bytes()[2..]);
    }
}

impl Fields for [u8] {
    fn array_at<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self[at + index])
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self[at..at + bytes.len()].copy_from_slice(bytes);
    }
}
