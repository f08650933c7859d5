//! The setters that several request builders share.

/// Gives a builder with a field `request.choices` its setters.
macro_rules! choice_setters {
    () => {
        /// Sets a label. There can be 128, each of up to 4096 bytes.
        pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
            self.request.choices.labels.insert(key.into(), Some(value.into()));
            self
        }

        /// Its automatic checkpoints.
        pub fn timeline(mut self, timeline: crate::Timeline) -> Self {
            self.request.choices.timeline = Some(timeline);
            self
        }

        /// What happens when it is idle.
        pub fn idle(mut self, idle: crate::Idle) -> Self {
            self.request.choices.idle = Some(idle);
            self
        }

        /// What it goes on from if its VM dies. By default that is its disk.
        pub fn recover_from(mut self, choice: crate::RecoverFrom) -> Self {
            self.request.choices.recover_from = Some(choice);
            self
        }

        /// Suspends it this long from now, once, whatever it is doing. `Duration::MAX` is never.
        pub fn suspend_in(mut self, delay: std::time::Duration) -> Self {
            self.request.choices.suspend_in = Some(delay);
            self
        }

        /// Removes it this long from now, whatever it is doing. `Duration::MAX` is for ever.
        pub fn lifetime(mut self, lifetime: std::time::Duration) -> Self {
            self.request.choices.lifetime = Some(lifetime);
            self
        }
    };
}
pub(crate) use choice_setters;

/// Gives a builder with a field `request.sizes` its setters.
macro_rules! size_setters {
    () => {
        /// The number of processors, from 1 to 32.
        pub fn cpus(mut self, cpus: u32) -> Self {
            self.request.sizes.cpus = Some(cpus);
            self
        }

        /// The memory, from 128 MiB to 256 GiB. The host spends only what the guest touches.
        pub fn memory(mut self, memory: space_core::Size) -> Self {
            self.request.sizes.memory = Some(memory);
            self
        }

        /// The writable disk, from 64 MiB to 4 TiB. The host spends only what the guest writes.
        pub fn disk(mut self, disk: space_core::Size) -> Self {
            self.request.sizes.disk = Some(disk);
            self
        }
    };
}
pub(crate) use size_setters;

/// Gives a builder with a field `request.access` its setters.
macro_rules! access_setters {
    ($about:literal) => {
        #[doc = $about]
        pub fn policy(mut self, policy: crate::Policy) -> Self {
            self.request.access.policy = Some(policy);
            self
        }

        /// The value of a secret that the policy names. It is kept in the runtime's memory alone.
        pub fn secret(mut self, name: impl Into<String>, value: impl Into<crate::Secret>) -> Self {
            self.request
                .access
                .secrets
                .insert(name.into(), space_api::requests::SecretValue(value.into()));
            self
        }
    };
}
pub(crate) use access_setters;
