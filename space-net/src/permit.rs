//! Gets leave for what a connection carries, and watches that it still has it.

use std::{
    net::IpAddr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use space_core::{
    Answer, Approval, Attempt,
    judge::{Call, Effect, Question},
    lock,
};
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

use crate::{
    Decision, Gate, Outcome, config::Endpoint, dial::Way, gate::MAX_APPROVALS, refusal::Refusal,
    rules::Rules,
};

const EXCERPT: usize = 4096;

/// The authority over one connection of a guest.
#[derive(Debug)]
pub(crate) struct Warden {
    pub(crate) gate: Arc<Gate>,
    pub(crate) target: Endpoint,
    /// Whether the client has turned out to speak TLS.
    pub(crate) is_tls: AtomicBool,
    way: OnceCell<Way>,
    permits: Mutex<Vec<Weak<Permit>>>,
}

/// What wants to go out: a request, or a connection that nobody will see into.
#[derive(Debug)]
pub(crate) struct Errand {
    pub(crate) attempt: Attempt,
    pub(crate) call: Option<Call>,
    /// The names of the secrets that go with it.
    pub(crate) secrets: Vec<String>,
    /// How many inspectors have passed it. `None` if it may carry something that nobody has read.
    pub(crate) inspectors: Option<usize>,
    /// Whether secrets are masked in what comes back.
    pub(crate) is_masked: bool,
}

/// Leave for an errand. It is watched for as long as it is held.
#[derive(Debug)]
pub(crate) struct Permit {
    pub(crate) errand: Errand,
    reason: String,
    /// The term in which it was approved, if it was.
    approved: Option<u64>,
    _busy: Busy,
}

/// Keeps the sandbox from being idle.
#[derive(Debug)]
struct Busy(Arc<Gate>, fn(&Gate) -> &AtomicUsize);

impl Busy {
    fn new(gate: &Arc<Gate>, count: fn(&Gate) -> &AtomicUsize) -> Self {
        count(gate).fetch_add(1, Relaxed);
        gate.touch();
        Self(gate.clone(), count)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Relaxed);
        self.0.touch();
    }
}

impl Warden {
    pub(crate) fn new(gate: Arc<Gate>, target: Endpoint) -> Self {
        Self { gate, target, is_tls: false.into(), way: OnceCell::new(), permits: Mutex::default() }
    }

    pub(crate) fn question<'a>(&'a self, call: Option<&'a Call>) -> Question<'a> {
        let addresses: &[IpAddr] = self.way.get().map_or(&[], |way| &way.real);
        Question { host: &self.target.host, port: self.target.port, addresses, call }
    }

    /// This looks the name up, so policy must have permitted it.
    pub(crate) async fn way(&self, is_plain_http: bool) -> Result<&Way, Refusal> {
        self.way.get_or_try_init(|| Way::find(&self.gate, self.target.clone(), is_plain_http)).await
    }

    /// Judges the name, and then what it stands for. `body` is for whoever is asked.
    pub(crate) async fn permit(
        &self,
        errand: Errand,
        body: Option<&[u8]>,
        is_tunnel: bool,
    ) -> Result<Arc<Permit>, Refusal> {
        let (mut approved, mut reason) = (None, String::new());
        let term = self.gate.held.borrow().term;
        self.gate.gateway.check_lease().map_err(|error| Refusal::failed(error.to_string()))?;
        for is_looked_up in [false, true] {
            if is_looked_up {
                self.way(errand.call.is_some() && !errand.attempt.tls).await?;
            }
            let rules = self.gate.rules();
            let (effect, rule) = rules.verdict(self.question(errand.call.as_ref()));
            if effect == Effect::Deny {
                return Err(Refusal::forbidden(rule));
            }
            // Nobody is asked about what would be refused anyway.
            self.check_secrets(&rules, &errand)?;
            drop(rules);
            if effect == Effect::Ask && approved.is_none() {
                approved = self.ask(&errand, &rule, body).await?.then(|| rule.clone());
            }
            reason = rule;
        }
        let _busy = Busy::new(
            &self.gate,
            if is_tunnel { |gate| &gate.tunnels } else { |gate| &gate.requests },
        );
        let permit = Arc::new(Permit {
            errand,
            approved: approved.as_ref().map(|_| term),
            reason: approved.unwrap_or(reason),
            _busy,
        });
        let mut permits = lock(&self.permits);
        permits.retain(|permit| permit.strong_count() > 0);
        permits.push(Arc::downgrade(&permit));
        Ok(permit)
    }

    /// The last step before anything is sent: a last look at the rules, and the audit log.
    pub(crate) fn commit(&self, permit: &Permit) -> Result<(), Refusal> {
        self.check(permit)?;
        let outcome = if permit.approved.is_some() { Outcome::Approved } else { Outcome::Allowed };
        let decision = Decision::new(&permit.errand.attempt, outcome, permit.reason.clone());
        self.gate.record(&Decision { secrets: permit.errand.secrets.clone(), ..decision })
    }

    fn check_secrets(&self, rules: &Rules<'_>, errand: &Errand) -> Result<(), Refusal> {
        let (question, is_tls) = (self.question(errand.call.as_ref()), errand.attempt.tls);
        errand
            .secrets
            .iter()
            .try_for_each(|name| rules.may_send(name, question, is_tls))
            .map_err(Refusal::forbidden)
    }

    fn check(&self, Permit { errand, approved, .. }: &Permit) -> Result<(), Refusal> {
        let (rules, question) = (self.gate.rules(), self.question(errand.call.as_ref()));
        match rules.verdict(question) {
            (Effect::Deny, rule) => return Err(Refusal::forbidden(rule)),
            (Effect::Ask, rule) if *approved != Some(rules.held.term) => {
                return Err(Refusal::forbidden(rule));
            }
            // The client connects again, and then its placeholder is swapped.
            (Effect::Allow, _)
                if errand.call.is_none()
                    && self.is_tls.load(Relaxed)
                    && rules.has_secret(question) =>
            {
                return Err(Refusal::forbidden("a rule now has a secret for this host"));
            }
            _ => {}
        }
        let may_echo = match errand.call {
            Some(_) => rules.has_sent_to(question.host),
            None => rules.may_echo(question),
        };
        if may_echo && !errand.is_masked {
            return Err(Refusal::forbidden(
                "this host has been sent a secret, and could give it back unmasked",
            ));
        }
        let is_unread = errand.inspectors.is_none() && rules.minds_tools(question);
        if errand.call.is_some()
            && (is_unread || rules.inspectors(question).len() > errand.inspectors.unwrap_or(0))
        {
            return Err(Refusal::forbidden(
                "a rule on tools or an inspector applies, and has not seen it",
            ));
        }
        self.way.get().map_or(Ok(()), |way| way.check(&rules.settings))?;
        self.check_secrets(&rules, errand)
    }

    /// Calls `look` now and after each change of the rules, until it finds something.
    async fn watch<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let (mut held, mut settings) =
            (self.gate.held.subscribe(), self.gate.gateway.settings.subscribe());
        loop {
            let masks = self.gate.masks();
            let mut sent = masks.sent.subscribe();
            let expiry = self.gate.rules().next_expiry();
            if let Some(found) = look() {
                return found;
            }
            tokio::select! {
                _ = held.changed() => {}
                _ = settings.changed() => {}
                _ = sent.changed() => {}
                () = sleep(expiry.unwrap_or(Duration::MAX)) => {}
            }
        }
    }

    /// Waits until something that the connection carries has lost its permission.
    pub(crate) async fn withdrawn(&self) {
        let (permit, refusal) = self
            .watch(|| {
                let permits: Vec<_> =
                    lock(&self.permits).iter().filter_map(Weak::upgrade).collect();
                permits
                    .into_iter()
                    .find_map(|permit| self.check(&permit).err().map(|it| (permit, it)))
            })
            .await;
        let _ =
            self.gate.record(&Decision::new(&permit.errand.attempt, Outcome::Cut, refusal.reason));
    }

    /// Says whether it was approved, as opposed to allowed by a change of policy.
    async fn ask(&self, errand: &Errand, rule: &str, body: Option<&[u8]>) -> Result<bool, Refusal> {
        let (gate, attempt) = (&self.gate, &errand.attempt);
        let settled = self.watch(|| {
            let rules = gate.rules();
            match rules.verdict(self.question(errand.call.as_ref())) {
                (Effect::Ask, rule) => {
                    rules.held.rights.is_standing(&rule, attempt).then_some(Ok(true))
                }
                (Effect::Allow, _) => Some(Ok(false)),
                (Effect::Deny, rule) => Some(Err(Refusal::forbidden(rule))),
            }
        });
        let answered = async {
            let _room = gate.approvals.try_acquire().map_err(|_| {
                Refusal::over_limit(MAX_APPROVALS, "requests that wait for approval")
            })?;
            let (_busy, patience) = (
                Busy::new(gate, |gate| &gate.requests),
                gate.rules().settings.network.approvals.timeout,
            );
            let mut approval = Approval::new(
                gate.subject.namespace.as_str(),
                gate.subject.sandbox,
                attempt.clone(),
                rule,
            );
            // A rule that is named after the ceiling only makes itself harder to approve.
            approval.needs_admin = rule.contains(crate::rules::CEILING);
            approval.expires += patience;
            approval.body =
                body.map(|body| String::from_utf8_lossy(&body[..body.len().min(EXCERPT)]).into());
            match timeout(patience, gate.approver.decide(&approval)).await {
                Ok(Answer::Approve) => {}
                Ok(Answer::Always) => gate.change(|held| held.rights.always(&approval)),
                Ok(_) => {
                    return Err(Refusal::forbidden(format!("{rule}, and approval was denied")));
                }
                Err(_) => {
                    return Err(Refusal::forbidden(format!(
                        "{rule}, and nobody approved it in {patience:?}"
                    )));
                }
            }
            Ok(true)
        };
        tokio::select! {
            biased;
            settled = settled => settled,
            answered = answered => answered,
        }
    }
}
