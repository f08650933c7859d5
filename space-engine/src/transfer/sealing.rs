//! Encrypts the confidential part of a transfer: the private key of the sandbox's certificate
//! authority, and the masks of secrets that are short enough to be guessed from them.

use std::collections::BTreeSet;

use base64::{Engine as _, prelude::*};
use serde::{Deserialize, Serialize};
use space_core::{Name, Result, SandboxId};
use space_net::{Authority, SentSecrets};

use crate::{
    move_keys::{KEYS, MoveKeys},
    stored,
};

/// The ciphertext is bound to this, so it is a part of the format.
const PURPOSE: &str = "the sealed part of a parcel";

/// What a transfer has beside the sandbox's files and settings.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Protected {
    /// The masks that are safe to show.
    sent: SentSecrets,
    /// A [`Private`], encrypted, in Base64. A transfer by the first release has none.
    sealed: Option<String>,
    /// The secrets whose masks are in that.
    sealed_masks: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Private {
    authority: Option<Authority>,
    sent: SentSecrets,
    /// Its lineage, and the namespace of that.
    #[serde(rename = "line")]
    lineage: (Name, SandboxId),
}

/// The part of a [`Protected`] that this home's keys could recover.
pub(super) struct Unsealed {
    pub(super) authority: Option<Authority>,
    pub(super) sent: SentSecrets,
    pub(super) lineage: Option<(Name, SandboxId)>,
    /// What the sandbox has lost because the key is missing.
    pub(super) notices: Vec<String>,
}

impl MoveKeys {
    pub(super) fn seal(
        &self,
        authority: Option<Authority>,
        mut sent: SentSecrets,
        lineage: (Name, SandboxId),
    ) -> Result<Protected> {
        let key = self.first()?;
        let private = Private { authority, sent: sent.take_guessable(), lineage };
        let sealed = key.seal(PURPOSE, stored::encode(&private)?.into());
        let sealed_masks = private.sent.names();
        Ok(Protected { sent, sealed: Some(BASE64_STANDARD.encode(sealed)), sealed_masks })
    }

    /// `authority` is the one that the transfer has in the clear, as those by the first release do.
    pub(super) fn unseal(
        &self,
        protected: Protected,
        authority: Option<Authority>,
        has_processes: bool,
    ) -> Result<Unsealed> {
        let Protected { mut sent, sealed, sealed_masks } = protected;
        let Some(sealed) = sealed else {
            return Ok(Unsealed { authority, sent, lineage: None, notices: Vec::new() });
        };
        let sealed = BASE64_STANDARD.decode(sealed).unwrap_or_default();
        if let Some(text) = self.all()?.iter().find_map(|it| it.open(PURPOSE, sealed.clone()).ok())
        {
            let private: Private = stored::decode(&text, PURPOSE)?;
            sent.merge(&private.sent);
            let Private { authority, lineage, .. } = private;
            return Ok(Unsealed { authority, sent, lineage: Some(lineage), notices: Vec::new() });
        }
        let processes = has_processes.then(|| {
            "processes that were running, and had read the trust store, refuse the hosts whose TLS \
             the gateway opens until they are restarted"
                .to_owned()
        });
        let masks = sealed_masks.iter().take(64).map(|name| {
            format!("the short secret {name:.128} is not masked in responses until the sandbox sends it again")
        });
        let notice = |effect| {
            format!("this home lacks the `{KEYS}` of the one that it came from, so {effect}")
        };
        let notices = processes.into_iter().chain(masks).map(notice).collect();
        Ok(Unsealed { authority: Some(Authority::generate()?), sent, lineage: None, notices })
    }
}
