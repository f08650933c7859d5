//! Connects to a runtime in another process, and runs the hooks that stay in this one.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use space_api::{
    Operation, Pending, Principal,
    http::{Address, Client, Endpoint, HttpClient},
    op,
    replies::Question,
    requests::{AnswerApproval, AwaitQuestions, Nothing, ProvideSecret, SecretValue},
};
use space_core::{ApprovalId, Approver, Credentials, ErrorKind, Progress, Result, Secret, Step};
use tokio_util::task::AbortOnDropHandle;

use crate::Runtime;

/// How soon a server that is away is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// The request of [`Runtime::connect`]. Await it.
#[must_use = "nothing happens until this is awaited"]
pub struct Connect {
    pub(crate) endpoint: Endpoint,
    pub(crate) hooks: Hooks,
}

#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(crate) approver: Option<Arc<dyn Approver>>,
    pub(crate) credentials: Option<Arc<dyn Credentials>>,
}

impl Runtime {
    /// Connects to a runtime in another process, such as `space serve`, at `unix:PATH`,
    /// `http://HOST:PORT` or `https://HOST:PORT`.
    ///
    /// Its handles work as those of an embedded one, and those of durable sandboxes outlast a restart
    /// of it. Where a call makes the runtime read or write a file, as a build or an export does, the
    /// path is one on the runtime's host.
    ///
    /// ```no_run
    /// # async fn example() -> space_sandbox::Result<()> {
    /// use space_sandbox::Runtime;
    ///
    /// let runtime = Runtime::connect("https://space.example.test:7700").key("the API key").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Unavailable` if nothing answers there, and `Unauthenticated` if the key is missing or wrong.
    pub fn connect(url: &str) -> Connect {
        let socket = url.strip_prefix("unix:").map(|path| Address::Socket(path.into()));
        Connect::to(socket.unwrap_or_else(|| Address::Url(url.into())))
    }
}

impl Connect {
    pub(crate) fn to(address: Address) -> Self {
        let endpoint =
            Endpoint { address, key: None, authority: None, progress: Progress::default() };
        Self { endpoint, hooks: Hooks::default() }
    }

    /// The [API key](crate::Keys), which any server but a home's own socket needs. The handles act in
    /// its namespace, and as its agent.
    pub fn key(mut self, key: impl Into<Secret>) -> Self {
        self.endpoint.key = Some(key.into());
        self
    }

    /// Trusts the certificates in this PEM file, in place of the system's.
    pub fn authority(mut self, path: impl Into<PathBuf>) -> Self {
        self.endpoint.authority = Some(path.into());
        self
    }

    /// Answers `ask` rules from this process, until the runtime's last handle goes: those of the key's
    /// namespace, or for an admin those of all. It is also asked what began to wait before it came.
    pub fn approver(mut self, approver: Arc<dyn Approver>) -> Self {
        self.hooks.approver = Some(approver);
        self
    }

    /// Provides, in the same way, the secrets that the runtime has no source for. Of several
    /// providers the first answer counts. For two minutes
    /// after it has gone, a request that needs one waits up to 30 seconds for a successor.
    pub fn credentials(mut self, credentials: Arc<dyn Credentials>) -> Self {
        self.hooks.credentials = Some(credentials);
        self
    }

    /// Calls `listener` as downloads, imports and builds go on. It must not block.
    pub fn progress(mut self, listener: impl Fn(Step<'_>) + Send + Sync + 'static) -> Self {
        self.endpoint.progress = Progress::new(listener);
        self
    }
}

impl IntoFuture for Connect {
    type Output = Result<Runtime>;
    type IntoFuture = Pending<Runtime>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let client = Arc::new(Client::new(&self.endpoint)?);
            let hooks = self.hooks;
            let about = client.perform::<op::GetRuntime>(None, Nothing {}, None).await?;
            if hooks.approver.is_some() || hooks.credentials.is_some() {
                // Poll once now: this fails if the role is too low, and registers the hooks with the runtime.
                client.perform::<op::AwaitQuestions>(None, hooks.request(None), None).await?;
                let answer_questions = hooks.answer_questions(client.http.clone());
                tokio::spawn(client.closed().run_until_cancelled_owned(answer_questions));
            }
            if about.is_cluster {
                client.keep_session();
            }
            Ok(Runtime::remote(client, about))
        })
    }
}

impl Hooks {
    fn request(&self, known: Option<BTreeSet<ApprovalId>>) -> AwaitQuestions {
        AwaitQuestions {
            approvals: self.approver.is_some(),
            secrets: self.credentials.is_some(),
            known,
        }
    }

    /// Keeps a task for each open question.
    async fn answer_questions(self, http: HttpClient) {
        let mut tasks = HashMap::new();
        loop {
            let request = self.request(Some(tasks.keys().copied().collect()));
            let Ok(open) = http.perform::<op::AwaitQuestions>(None, None, request, None).await
            else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let mut before = std::mem::take(&mut tasks);
            for question in open {
                let id = question.id();
                let hooks = self.clone();
                let http = http.clone();
                let answer = async move {
                    if let Err(error) = hooks.answer(question, &http).await {
                        tracing::debug!(%error, "an answer was not taken");
                    }
                };
                let task = before.remove(&id);
                tasks.insert(
                    id,
                    task.unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(answer))),
                );
            }
        }
    }

    async fn answer(&self, question: Question, http: &HttpClient) -> Result<()> {
        match (question, &self.approver, &self.credentials) {
            (Question::Approval(approval), Some(approver), _) => {
                let principal = Principal { namespace: approval.namespace.parse()?, agent: None };
                let reply = AnswerApproval {
                    approval: approval.id,
                    answer: approver.decide(&approval).await,
                };
                deliver::<op::AnswerApproval>(http, Some(&principal), reply).await
            }
            (Question::Secret { id, request }, _, Some(credentials)) => {
                let fetched = credentials.fetch(&request).await;
                let error = fetched.as_ref().err().cloned();
                let secret = fetched.ok().flatten();
                let (valid_for, value) = secret.map(|it| (it.lifetime(), SecretValue(it))).unzip();
                let reply = ProvideSecret { question: id, value, valid_for, error };
                deliver::<op::ProvideSecret>(http, None, reply).await
            }
            _ => Ok(()),
        }
    }
}

/// Retries until the answer is delivered. The task is aborted when the request is no longer pending.
async fn deliver<O: Operation<Reply = ()>>(
    http: &HttpClient,
    principal: Option<&Principal>,
    answer: O::Request,
) -> Result<()> {
    loop {
        match http.perform::<O>(principal, None, answer.clone(), None).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::RateLimited) =>
            {
                tokio::time::sleep(RETRY).await
            }
            outcome => return outcome,
        }
    }
}

impl fmt::Debug for Connect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connect").field("address", &self.endpoint.address).finish_non_exhaustive()
    }
}
