//! One pool: what was asked for, and the members that it has.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use space_api::{
    settings::Sizes,
    types::{PoolInfo, PoolInfoFields},
};
use space_core::{Error, ErrorKind, Name, Resources, Result, Stock};
use tokio::time::Instant;

use super::{Member, Recipe};
use crate::templates::TemplateRecord;

/// How many claims are remembered.
const CLAIM_HISTORY: usize = 1024;
/// A refill waits this long after a claim, which leaves the processors to that sandbox's first command.
const REFILL_DELAY: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(10);

/// What is stored of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PoolConfig {
    pub(super) namespace: Name,
    pub(super) template: Name,
    /// As they were given, so that the pool follows a template that is rebuilt at another size.
    pub(super) sizes: Sizes,
    pub(super) size: u32,
    pub(super) max: u32,
    pub(super) warm: Option<String>,
}

#[derive(Debug)]
pub(super) struct PoolState {
    pub(super) config: PoolConfig,
    pub(super) generation: u64,
    /// `None` until the template has been read, and again whenever it may have changed.
    pub(super) recipe: Option<Recipe>,
    /// Those of the last recipe.
    pub(super) resources: Resources,
    /// Whether `target` follows from this config.
    pub(super) is_planned: bool,
    /// The oldest first. Some may be dead or out of date, until the keeper's next round.
    pub(super) members: VecDeque<Member>,
    pub(super) target: u32,
    /// How many members are being made.
    pub(super) making: u32,
    /// How many it has had in all.
    pub(super) made: u64,
    refill: Duration,
    claims: VecDeque<Instant>,
    hits: u64,
    misses: u64,
    failure: Option<(Instant, Error)>,
}

impl PoolState {
    pub(super) fn new(config: PoolConfig) -> Self {
        Self {
            config,
            generation: 0,
            recipe: None,
            resources: Resources::default(),
            is_planned: false,
            members: VecDeque::new(),
            target: 0,
            making: 0,
            made: 0,
            refill: Duration::ZERO,
            claims: VecDeque::new(),
            hits: 0,
            misses: 0,
            failure: None,
        }
    }

    pub(super) fn configure(&mut self, config: PoolConfig, generation: u64) {
        self.config = config;
        self.generation = generation;
        self.is_planned = false;
        self.forget_recipe();
    }

    pub(super) fn forget_recipe(&mut self) {
        self.recipe = None;
        self.failure = None;
    }

    pub(super) fn is_of(&self, namespace: &Name, template: &str) -> bool {
        self.config.namespace == *namespace && self.config.template.as_str() == template
    }

    /// Whether it is a pool of this template at this size.
    pub(super) fn serves(
        &self,
        namespace: &Name,
        template: &TemplateRecord,
        size: Resources,
    ) -> bool {
        self.is_of(namespace, &template.name)
            && template.resources(self.config.sizes).is_ok_and(|it| it == size)
    }

    pub(super) fn ready(&self) -> u32 {
        let fits = |member: &&Member| self.recipe.is_some_and(|it| member.fits(it, &self.config));
        self.members.iter().filter(fits).count().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn describe(&self) -> PoolInfo {
        let PoolConfig { template, size, max, warm, .. } = self.config.clone();
        let info = PoolInfoFields {
            template: template.to_string(),
            resources: self.resources,
            size,
            max,
            warm,
            target: self.target,
            ready: self.ready(),
            hits: self.hits,
            misses: self.misses,
            failure: self.failure.clone().map(|(_, error)| error),
        };
        info.build()
    }

    /// Takes out the oldest member of this recipe, and counts the demand.
    pub(super) fn claim(&mut self, recipe: Recipe) -> Option<Member> {
        self.recipe = self.recipe.filter(|it| *it == recipe);
        let first = self.members.iter().position(|member| member.fits(recipe, &self.config));
        let member = first.and_then(|index| self.members.remove(index));
        *if member.is_some() { &mut self.hits } else { &mut self.misses } += 1;
        self.claims.push_back(Instant::now());
        self.claims.drain(..self.claims.len().saturating_sub(CLAIM_HISTORY));
        member
    }

    pub(super) fn put_back(&mut self, member: Member) {
        self.members.push_front(member);
        self.hits = self.hits.saturating_sub(1);
    }

    pub(super) fn add(&mut self, member: Member) {
        self.recipe = self.recipe.filter(|recipe| *recipe == member.recipe);
        self.refill = member.took + REFILL_DELAY;
        self.made += 1;
        self.members.push_back(member);
    }

    /// Records the outcome of a refill attempt: stores its error, or clears the previous one.
    pub(super) fn note_attempt<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let error = outcome.as_ref().err();
        if let Some(error) = error.filter(|error| error.kind() != ErrorKind::Interrupted) {
            tracing::warn!(%error, template = %self.config.template, "a pool cannot be filled");
        }
        self.failure = error.map(|error| (Instant::now(), error.clone()));
        outcome.ok()
    }

    /// What the planner is told of it. `share` gives this host's part of a number of members.
    pub(super) fn stock(&self, share: impl Fn(u32) -> u32) -> Stock {
        let PoolConfig { namespace, template, size, max, .. } = &self.config;
        let mut stock = match self.recipe {
            Some(recipe) => Stock::new(recipe.resources, share(*size), share(*max)),
            None => Stock::new(Default::default(), 0, 0),
        };
        stock.namespace = namespace.to_string();
        stock.template = template.to_string();
        stock.claims = self.claims.iter().map(Instant::elapsed).collect();
        stock.refill = self.refill;
        stock
    }

    /// Takes out the members that are dead, out of date or too many. Without a recipe all stay.
    pub(super) fn take_surplus(&mut self) -> Vec<Member> {
        let Some(recipe) = self.recipe else { return Vec::new() };
        let (mut good, mut surplus): (Vec<_>, Vec<_>) =
            self.members.drain(..).partition(|member| member.fits(recipe, &self.config));
        surplus.extend(good.drain(good.len().min(self.target as usize)..));
        self.members = good.into();
        surplus
    }

    pub(super) fn may_retry(&self) -> bool {
        self.failure.as_ref().is_none_or(|(time, _)| time.elapsed() >= RETRY)
    }

    /// The delay before the next refill. It is bounded, so constant claims cannot starve the pool.
    pub(super) fn delay(&self) -> Duration {
        match self.claims.back() {
            Some(claim) if 2 * self.ready() >= self.target => {
                REFILL_DELAY.saturating_sub(claim.elapsed())
            }
            _ => {
                let recent =
                    self.claims.iter().rev().take_while(|it| it.elapsed() < 2 * REFILL_DELAY);
                recent
                    .last()
                    .map_or(Duration::ZERO, |first| REFILL_DELAY.saturating_sub(first.elapsed()))
            }
        }
    }
}
