//! The values of a sandbox's own secrets, encrypted in its record.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use space_core::{Result, Secret};
use space_net::{Gate, Grant};
use space_store::Key;

use super::Record;

impl Record {
    /// Puts those of `values` that are not revoked into the record, in place of any that it had.
    pub fn seal_secrets(&mut self, key: &Key, mut values: Vec<(String, Secret)>) {
        values.retain(|(name, _)| self.rights.grants.get(name) != Some(&Grant::Revoked));
        // Neither a name nor a value can have a line break.
        let lines = values.iter().flat_map(|(name, value)| [name.as_bytes(), value.expose()]);
        let lines = Vec::from_iter(lines).join(&b'\n');
        let key = key.of(self.namespace.as_str());
        let seal = || BASE64_STANDARD.encode(key.seal(&self.id.to_string(), lines));
        self.migration.secrets = (!values.is_empty()).then(seal);
    }

    /// Gives a gate the values that the record has.
    pub fn restore_secrets(&self, key: &Key, gate: &Gate) -> Result<()> {
        let Some(sealed) = &self.migration.secrets else { return Ok(()) };
        let sealed = BASE64_STANDARD.decode(sealed).unwrap_or_default();
        let key = key.of(self.namespace.as_str());
        let opened = Secret::new(key.open(&self.id.to_string(), sealed)?);
        let mut lines = opened.expose().split(|byte| *byte == b'\n');
        while let Some((name, value)) = lines.next().zip(lines.next()) {
            gate.bind(&String::from_utf8_lossy(name), Secret::new(value))?;
        }
        Ok(())
    }
}
