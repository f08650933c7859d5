//! Authorizes what a connection carries, and checks it again when the policy changes.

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
    Gate, Outcome, config::Endpoint, dial::Destination, gate::MAX_APPROVALS, refusal::Refusal,
    rules::Rules,
};

const EXCERPT: usize = 4096;

/// Authorizes the requests on one connection of a guest.
#[derive(Debug)]
pub(crate) struct ConnectionGuard {
    pub(crate) gate: Arc<Gate>,
    pub(crate) target: Endpoint,
    /// Whether the client has turned out to speak TLS.
    pub(crate) is_tls: AtomicBool,
    /// Whether a web server has answered what did not look like HTTP or TLS.
    pub(crate) is_web: AtomicBool,
    destination: OnceCell<Destination>,
    permits: Mutex<Vec<Weak<Permit>>>,
}

/// An HTTP request, or a whole connection whose content the gateway does not read.
#[derive(Debug)]
pub(crate) struct OutboundRequest {
    pub(crate) attempt: Attempt,
    pub(crate) call: Option<Call>,
    /// The names of the secrets that go with it.
    pub(crate) secrets: Vec<String>,
    /// How many inspectors have passed it. `None` if it may carry something that nobody has read.
    pub(crate) inspectors: Option<usize>,
    /// Whether secrets are masked in what comes back.
    pub(crate) is_masked: bool,
}

/// The authorization of a request. It is checked again at each change of the rules, until it is dropped.
#[derive(Debug)]
pub(crate) struct Permit {
    pub(crate) outbound: OutboundRequest,
    reason: String,
    /// The ownership epoch at approval, if approved. A hand-off starts a new epoch and voids the approval.
    approved: Option<u64>,
    _busy: ActivityGuard,
}

/// Keeps the sandbox from being idle.
#[derive(Debug)]
struct ActivityGuard(Arc<Gate>, fn(&Gate) -> &AtomicUsize);

impl ActivityGuard {
    fn new(gate: &Arc<Gate>, count: fn(&Gate) -> &AtomicUsize) -> Self {
        count(gate).fetch_add(1, Relaxed);
        gate.touch();
        Self(gate.clone(), count)
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Relaxed);
        self.0.touch();
    }
}

impl ConnectionGuard {
    pub(crate) fn new(gate: Arc<Gate>, target: Endpoint) -> Self {
        Self {
            gate,
            target,
            is_tls: false.into(),
            is_web: false.into(),
            destination: OnceCell::new(),
            permits: Mutex::default(),
        }
    }

    pub(crate) fn question<'a>(&'a self, call: Option<&'a Call>) -> Question<'a> {
        let addresses: &[IpAddr] =
            self.destination.get().map_or(&[], |destination| &destination.real);
        Question { host: &self.target.host, port: self.target.port, addresses, call }
    }

    /// This looks the name up, so policy must have permitted it.
    pub(crate) async fn destination(&self, is_plain_http: bool) -> Result<&Destination, Refusal> {
        self.destination
            .get_or_try_init(|| Destination::find(&self.gate, self.target.clone(), is_plain_http))
            .await
    }

    /// Judges the host name, and then the addresses that it resolves to. `body` is shown to an approver.
    pub(crate) async fn permit(
        &self,
        outbound: OutboundRequest,
        body: Option<&[u8]>,
        is_tunnel: bool,
    ) -> Result<Arc<Permit>, Refusal> {
        let mut approved = None;
        let mut reason = String::new();
        let term = self.gate.held.borrow().term;
        self.gate.gateway.check_lease().map_err(|error| Refusal::failed(error.to_string()))?;
        for is_looked_up in [false, true] {
            if is_looked_up {
                self.destination(outbound.call.is_some() && !outbound.attempt.tls).await?;
            }
            let rules = self.gate.rules();
            let (effect, rule) = rules.verdict(self.question(outbound.call.as_ref()));
            if effect == Effect::Deny {
                return Err(Refusal::forbidden(rule));
            }
            // Nobody is asked about what would be refused anyway.
            self.check_secrets(&rules, &outbound)?;
            drop(rules);
            if effect == Effect::Ask && approved.is_none() {
                approved = self.ask(&outbound, &rule, body).await?.then(|| rule.clone());
            }
            reason = rule;
        }
        let _busy = ActivityGuard::new(
            &self.gate,
            if is_tunnel { |gate| &gate.tunnels } else { |gate| &gate.requests },
        );
        let permit = Arc::new(Permit {
            outbound,
            approved: approved.as_ref().map(|_| term),
            reason: approved.unwrap_or(reason),
            _busy,
        });
        let mut permits = lock(&self.permits);
        permits.retain(|permit| permit.strong_count() > 0);
        permits.push(Arc::downgrade(&permit));
        Ok(permit)
    }

    /// Checks the rules once more and writes the audit log. Nothing is sent before this.
    pub(crate) fn commit(&self, permit: &Permit) -> Result<(), Refusal> {
        self.check(permit)?;
        let outcome = if permit.approved.is_some() { Outcome::Approved } else { Outcome::Allowed };
        let mut decision =
            crate::audit::decision(&permit.outbound.attempt, outcome, permit.reason.clone());
        decision.secrets.clone_from(&permit.outbound.secrets);
        self.gate.record(&decision)
    }

    fn check_secrets(&self, rules: &Rules<'_>, outbound: &OutboundRequest) -> Result<(), Refusal> {
        let question = self.question(outbound.call.as_ref());
        let is_tls = outbound.attempt.tls;
        outbound
            .secrets
            .iter()
            .try_for_each(|name| rules.may_send(name, question, is_tls))
            .map_err(Refusal::forbidden)
    }

    pub(crate) fn check(&self, Permit { outbound, approved, .. }: &Permit) -> Result<(), Refusal> {
        let rules = self.gate.rules();
        let question = self.question(outbound.call.as_ref());
        match rules.verdict(question) {
            (Effect::Deny, rule) => return Err(Refusal::forbidden(rule)),
            (Effect::Ask, rule) if *approved != Some(rules.held.term) => {
                return Err(Refusal::forbidden(rule));
            }
            // The client connects again, and then its placeholder is swapped.
            (Effect::Allow, _)
                if outbound.call.is_none()
                    && self.is_tls.load(Relaxed)
                    && rules.has_secret(question) =>
            {
                return Err(Refusal::forbidden("a rule now has a secret for this host"));
            }
            _ => {}
        }
        let is_web = self.is_tls.load(Relaxed) || self.is_web.load(Relaxed);
        let may_echo = match outbound.call.is_some() || is_web {
            true => rules.has_sent_to(question.host),
            false => rules.may_echo(question),
        };
        if may_echo && !outbound.is_masked {
            return Err(Refusal::forbidden(
                "this host has received a secret, and could echo it unmasked",
            ));
        }
        let is_unread = outbound.inspectors.is_none() && rules.minds_tools(question);
        if outbound.call.is_some()
            && (is_unread || rules.inspectors(question).len() > outbound.inspectors.unwrap_or(0))
        {
            return Err(Refusal::forbidden(
                "a rule on tools or an inspector applies, and has not seen it",
            ));
        }
        self.destination.get().map_or(Ok(()), |destination| destination.check(&rules.settings))?;
        self.check_secrets(&rules, outbound)
    }

    /// Calls `look` now and after each change of the rules, until it finds something.
    async fn watch<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let mut held = self.gate.held.subscribe();
        let mut settings = self.gate.gateway.settings.subscribe();
        loop {
            let masks = self.gate.all_masks();
            let [mut lineage, mut namespace] = masks.subscribe();
            let expiry = self.gate.rules().next_expiry();
            if let Some(found) = look() {
                return found;
            }
            tokio::select! {
                _ = held.changed() => {}
                _ = settings.changed() => {}
                _ = lineage.changed() => {}
                _ = namespace.changed() => {}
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
        let _ = self.gate.record(&crate::audit::decision(
            &permit.outbound.attempt,
            Outcome::Cut,
            refusal.reason,
        ));
    }

    /// Says whether it was approved, as opposed to allowed by a change of policy.
    async fn ask(
        &self,
        outbound: &OutboundRequest,
        rule: &str,
        body: Option<&[u8]>,
    ) -> Result<bool, Refusal> {
        let gate = &self.gate;
        let attempt = &outbound.attempt;
        let settled = self.watch(|| {
            let rules = gate.rules();
            match rules.verdict(self.question(outbound.call.as_ref())) {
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
            let _busy = ActivityGuard::new(gate, |gate| &gate.requests);
            let approval_wait = gate.rules().settings.network.approvals.timeout;
            let mut approval = Approval::new(
                gate.subject.namespace.as_str(),
                gate.subject.sandbox,
                attempt.clone(),
                rule,
            );
            // A rule whose name imitates the ceiling's gains nothing: it only needs an admin's approval.
            approval.needs_admin = rule.contains(crate::rules::CEILING);
            approval.expires += approval_wait;
            approval.body =
                body.map(|body| String::from_utf8_lossy(&body[..body.len().min(EXCERPT)]).into());
            match timeout(approval_wait, gate.approver.decide(&approval)).await {
                Ok(Answer::Approve) => {}
                Ok(Answer::Always) => gate.change(|held| held.rights.always(&approval)),
                Ok(_) => {
                    return Err(Refusal::forbidden(format!("{rule}, and approval was denied")));
                }
                Err(_) => {
                    return Err(Refusal::forbidden(format!(
                        "{rule}, and nobody approved it in {approval_wait:?}"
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
