//! How one rule or pattern stands to another. This explains decisions, and never makes one.

use super::{
    Rule,
    pattern::{Glob, Host, List, Method, PathGlob, Ports, fits, fits_text},
};

/// A set of things that may be done.
pub(super) trait Scope {
    /// Whether it is sure to have all that `other` has.
    fn covers(&self, other: &Self) -> bool;

    /// Whether the two may have anything in common.
    fn meets(&self, other: &Self) -> bool;
}

/// Two patterns that both have a star can be padded to agree in all but their ends.
fn meet<T>(a: &[T], b: &[T], is_star: fn(&T) -> bool, same: fn(&T, &T) -> bool) -> bool {
    let agree = |pairs: &mut dyn Iterator<Item = (&T, &T)>| {
        pairs.take_while(|(a, b)| !is_star(a) && !is_star(b)).all(|(a, b)| same(a, b))
    };
    match (a.iter().any(is_star), b.iter().any(is_star)) {
        (true, true) => {
            agree(&mut a.iter().zip(b)) && agree(&mut a.iter().rev().zip(b.iter().rev()))
        }
        (_, false) => fits(a, b, is_star, same),
        (false, true) => fits(b, a, is_star, same),
    }
}

impl Scope for [u8] {
    fn covers(&self, other: &Self) -> bool {
        fits_text(self, other, false)
    }

    fn meets(&self, other: &Self) -> bool {
        meet(self, other, |byte| *byte == b'*', u8::eq)
    }
}

/// The segments of a path.
impl Scope for Vec<Vec<u8>> {
    fn covers(&self, other: &Self) -> bool {
        fits(self, other, |part| part == b"**", |a, b| b != b"**" && a[..].covers(b))
    }

    fn meets(&self, other: &Self) -> bool {
        meet(self, other, |part| part == b"**", |a, b| a[..].meets(b))
    }
}

impl Scope for PathGlob {
    fn covers(&self, other: &Self) -> bool {
        self.segments.covers(&other.segments)
    }

    fn meets(&self, other: &Self) -> bool {
        self.segments.meets(&other.segments)
    }
}

impl Scope for Glob {
    fn covers(&self, other: &Self) -> bool {
        self.0.as_bytes().covers(other.0.as_bytes())
    }

    fn meets(&self, other: &Self) -> bool {
        self.0.as_bytes().meets(other.0.as_bytes())
    }
}

impl Scope for Method {
    fn covers(&self, other: &Self) -> bool {
        self == other
    }

    fn meets(&self, other: &Self) -> bool {
        self == other
    }
}

impl Scope for Ports {
    fn covers(&self, other: &Self) -> bool {
        self.0.contains(other.0.start()) && self.0.contains(other.0.end())
    }

    fn meets(&self, other: &Self) -> bool {
        self.0.start() <= other.0.end() && other.0.start() <= self.0.end()
    }
}

impl Scope for Host {
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Below(parent), Self::Name(name) | Self::Below(name)) => name.ends_with(parent),
            (Self::Range(outer), Self::Range(inner)) => outer.contains(inner),
            _ => self == other,
        }
    }

    fn meets(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

impl<T: Scope> Scope for List<T> {
    fn covers(&self, other: &Self) -> bool {
        let has = |item: &T| self.admits(|own| own.covers(item));
        self.is_any() || !other.is_any() && other.0.iter().all(has)
    }

    fn meets(&self, other: &Self) -> bool {
        self.admits(|own| other.admits(|item| own.meets(item)))
    }
}

/// Secrets are left out of account.
impl Scope for Rule {
    fn covers(&self, other: &Self) -> bool {
        let ports = |rule: &Self| match rule.ports.is_any() {
            true => List(vec![Ports(80..=80), Ports(443..=443)]),
            false => rule.ports.clone(),
        };
        self.host.covers(&other.host)
            && ports(self).covers(&ports(other))
            && self.methods.covers(&other.methods)
            && self.paths.covers(&other.paths)
            && self.tools.covers(&other.tools)
    }

    fn meets(&self, other: &Self) -> bool {
        self.host.meets(&other.host)
            && self.ports.meets(&other.ports)
            && self.methods.meets(&other.methods)
            && self.paths.meets(&other.paths)
            && self.tools.meets(&other.tools)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, failure_persistence: None, ..Default::default() })]
            #[test]
            fn patterns_stand_to_each_other_as_their_texts_do(a in "[ab*]{0,4}", b in "[ab*]{0,4}") {
    let a = a.as_bytes();
    let b = b.as_bytes();
                let text = |n: u32| (0..n.ilog2()).map(|bit| b"ab"[(n >> bit) as usize & 1]).collect::<Vec<_>>();
                let fit: Vec<_> = (1..512).map(text).map(|it| (a.covers(&it), b.covers(&it))).collect();
                prop_assert_eq!(a.meets(b), fit.contains(&(true, true)));
                prop_assert!(!a.covers(b) || !fit.contains(&(false, true)));
            }
        }
}
