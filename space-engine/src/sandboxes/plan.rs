//! The reconciler's decisions, with no I/O.

use crate::record::Desired;

/// Where a sandbox's current state is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Observed {
    /// In its head, the checkpoint that its record names.
    Saved {
        memory: bool,
    },
    /// In a VM that an earlier runtime left behind.
    Unadopted,
    Running,
    Paused,
    /// In a VM that has died.
    Lost,
    Gone,
}

/// Each step changes the record at most once. Cut short anywhere, it leaves the sandbox as it was
/// before or as it is after, and maybe a VM or a volume that no record names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Start,
    Adopt,
    Pause,
    Resume,
    /// Saves the current state as the head, and ends the VM.
    Save {
        memory: bool,
    },
    /// From now on only the head's disk counts.
    ForgetMemory,
    /// Keeps the disk of a dead VM, and chooses a head to go on from.
    Salvage,
    Destroy,
}

pub(crate) fn next(desired: Desired, observed: Observed, durable: bool) -> Option<Step> {
    use Desired as D;
    use Observed as O;
    Some(match (desired, observed) {
        (_, O::Gone) => return None,
        (D::Removed, _) => Step::Destroy,
        (_, O::Unadopted) => Step::Adopt,
        // The owner of an ephemeral sandbox is there to be told, and to choose.
        (_, O::Lost) => return durable.then_some(Step::Salvage),
        (D::Running | D::Paused, O::Saved { .. }) => Step::Start,
        (D::Running, O::Paused) => Step::Resume,
        (D::Paused, O::Running) => Step::Pause,
        (D::Suspended, O::Running | O::Paused) => Step::Save { memory: true },
        (D::Stopped, O::Running | O::Paused) => Step::Save { memory: false },
        (D::Stopped, O::Saved { memory: true }) => Step::ForgetMemory,
        (D::Running, O::Running)
        | (D::Paused, O::Paused)
        | (D::Suspended | D::Stopped, O::Saved { .. }) => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A durable sandbox whose state is a number that grows while it runs.
    #[derive(Debug)]
    struct Model {
        desired: Desired,
        /// The saved state, and whether that has memory.
        head: (u32, bool),
        /// The VM that the record names: its state, and how the runtime sees it.
        vm: Option<(u32, Observed)>,
        gone: bool,
    }

    #[derive(Clone, Debug)]
    enum Input {
        Ask(Desired),
        Step,
        Work,
        RuntimeDies,
        VmDies,
    }

    impl Model {
        fn observed(&self) -> Observed {
            let saved = Observed::Saved { memory: self.head.1 };
            if self.gone { Observed::Gone } else { self.vm.map_or(saved, |vm| vm.1) }
        }

        fn state(&self) -> u32 {
            self.vm.map_or(self.head.0, |vm| vm.0)
        }

        /// Panics on a step whose precondition does not hold.
        fn step(&mut self) -> bool {
            use Observed::*;
            let Some(step) = next(self.desired, self.observed(), true) else { return false };
            let state = self.state();
            let observed = self.observed();
            match (step, observed) {
                (Step::Start, Saved { .. }) | (Step::Adopt, Unadopted) | (Step::Resume, Paused) => {
                    self.vm = Some((state, Running))
                }
                (Step::Pause, Running) => self.vm = Some((state, Paused)),
                (Step::Save { memory }, Running | Paused) => {
                    (self.head, self.vm) = ((state, memory), None)
                }
                (Step::ForgetMemory, Saved { .. }) => self.head.1 = false,
                (Step::Salvage, Lost) => self.vm = None,
                (Step::Destroy, _) => (self.vm, self.gone) = (None, true),
                other => panic!("{other:?}"),
            }
            assert!(self.state() == state || observed == Lost || self.gone, "{step:?} loses work");
            let drops_memory = matches!(step, Step::ForgetMemory | Step::Save { memory: false });
            assert!(!drops_memory || self.desired == Desired::Stopped);
            assert_eq!(self.gone, self.desired == Desired::Removed);
            true
        }
    }

    fn happening() -> impl Strategy<Value = Input> {
        use Desired::*;
        prop_oneof![
            12 => prop::sample::select(&[Running, Paused, Suspended, Stopped][..]).prop_map(Input::Ask),
            1 => Just(Input::Ask(Removed)),
            20 => Just(Input::Step),
            8 => Just(Input::Work),
            4 => Just(Input::RuntimeDies),
            4 => Just(Input::VmDies),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn every_history_converges_and_only_a_dead_vm_loses_work(history in prop::collection::vec(happening(), 0..40)) {
            let mut model = Model { desired: Desired::Running, head: (0, true), vm: None, gone: false };
            for happening in history {
                match (happening, &mut model.vm) {
                    (Input::Ask(desired), _) if model.desired != Desired::Removed => model.desired = desired,
                    (Input::Step, _) => _ = model.step(),
                    (Input::Work, Some((state, Observed::Running))) => *state += 1,
                    (Input::RuntimeDies, Some((_, seen))) if *seen != Observed::Lost => *seen = Observed::Unadopted,
                    (Input::VmDies, Some((_, seen))) => *seen = Observed::Lost,
                    _ => {}
                }
            }
            prop_assert!((0..4).any(|_| !model.step()), "{model:?} needs over three steps");
            let reached = match model.observed() {
                Observed::Running => Desired::Running,
                Observed::Paused => Desired::Paused,
                Observed::Saved { memory: false } if model.desired == Desired::Stopped => Desired::Stopped,
                Observed::Saved { .. } => Desired::Suspended,
                Observed::Gone => Desired::Removed,
                other => panic!("it stays {other:?}"),
            };
            prop_assert_eq!(reached, model.desired);
        }
    }

    #[test]
    fn an_ephemeral_sandbox_that_died_can_only_be_removed() {
        assert_eq!(next(Desired::Running, Observed::Lost, false), None);
        assert_eq!(next(Desired::Removed, Observed::Lost, false), Some(Step::Destroy));
    }
}
