//! Carries a session over a transport: the handshake on each side, then frames both ways.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    CAPABILITIES, Channel, VERSION,
    frame::MAX_FRAME,
    greeting::Greeting,
    session::{Session, Terms},
};

/// How long the host waits for an answer before it assumes that the guest is inside a frame.
const FILLER_DELAY: Duration = Duration::from_millis(50);
/// How long it then waits before it greets again. Each later wait is twice the last.
const FIRST_REPEAT: Duration = Duration::from_millis(500);
/// How much can be read past the end of the largest frame, which is one read of a guest's serial port.
const READ_AHEAD: usize = 4096;

/// Why a link ended, or did not begin.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The transport failed or ended. Another link can resume the session.
    #[error("the transport broke: {0}")]
    Broken(#[from] io::Error),
    /// Bytes arrived that are no frame of this session. Another link can resume it.
    #[error("the peer sent something that is not a frame")]
    Garbage,
    /// The peer broke the rules.
    #[error("the peer broke the protocol: {0}")]
    Violation(&'static str),
    /// The guest speaks a version that this host does not.
    #[error("the guest speaks protocol version {0}, and this release speaks version {VERSION}")]
    Version(u32),
    /// One of the two ends has closed the session.
    #[error("the session has ended")]
    SessionEnded,
}

impl LinkError {
    /// Whether the session can go on over another transport.
    pub fn is_resumable(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::Garbage)
    }
}

/// The host's end of a transport on which the guest has answered.
#[derive(Debug)]
pub struct Link<T> {
    transport: T,
    input: BytesMut,
    channel: Channel,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Link<T> {
    /// Starts a new session, which ends any that the guest has.
    pub async fn start(mut transport: T) -> Result<Self, LinkError> {
        let id = random()?;
        let (answer, input) = greet(&mut transport, id, 0).await?;
        let terms = Terms { id, tag: answer.tag, capabilities: answer.capabilities, is_host: true };
        Ok(Self { transport, input, channel: Channel::new(Session::new(terms)) })
    }

    /// Resumes a session whose last link has ended.
    pub async fn resume(mut transport: T, channel: Channel) -> Result<Self, LinkError> {
        let (id, received) = channel.with(|session| (session.terms.id, session.received));
        let (answer, input) = greet(&mut transport, id, received).await?;
        if answer.session != id {
            return Err(LinkError::SessionEnded);
        }
        channel.with(|session| session.rewind(answer.received))?;
        Ok(Self { transport, input, channel })
    }

    /// The session that this link carries.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Moves frames until the link ends.
    pub async fn run(mut self) -> LinkError {
        exchange(&mut self.transport, &mut self.input, &self.channel, &[]).await
    }
}

async fn greet<T: AsyncRead + AsyncWrite + Unpin>(
    transport: &mut T,
    session: u64,
    received: u64,
) -> Result<(Greeting, BytesMut), LinkError> {
    // Only the answer to the latest greeting counts, as the guest starts over at each.
    let latest = AtomicU64::new(0);
    let hello = || {
        let nonce = random()?;
        latest.store(nonce, Relaxed);
        let capabilities = CAPABILITIES;
        io::Result::Ok(
            Greeting { version: VERSION, capabilities, nonce, session, received, tag: 0 }.encode(),
        )
    };
    let (mut reader, mut writer) = tokio::io::split(transport);
    let mut input = BytesMut::new();
    let speak = async {
        writer.write_all(&hello()?).await?;
        // A guest that was saved inside a frame takes the greeting for the rest of it. Filler
        // completes that frame, whose tag is then wrong, and the guest looks at the bytes again.
        tokio::time::sleep(FILLER_DELAY).await;
        writer.write_all(&vec![0; MAX_FRAME]).await?;
        // A guest that has just been restored can read a greeting from its serial port and drop it.
        let mut delay = FIRST_REPEAT;
        loop {
            tokio::time::sleep(delay).await;
            writer.write_all(&hello()?).await?;
            delay = delay.saturating_mul(2);
        }
    };
    let listen = async {
        loop {
            let answer = next_greeting(&mut reader, &mut input).await?;
            if answer.nonce == latest.load(Relaxed) {
                return io::Result::Ok(answer);
            }
        }
    };
    let answer = tokio::select! {
        Err::<Infallible, io::Error>(error) = speak => return Err(error.into()),
        answer = listen => answer?,
    };
    match answer.version {
        VERSION => Ok((answer, input)),
        other => Err(LinkError::Version(other)),
    }
}

/// The guest's end: it keeps the current session from one transport to the next.
#[derive(Debug, Default)]
pub struct Listener {
    current: Option<Channel>,
}

impl Listener {
    /// Answers greetings and moves frames until `transport` breaks. `started` gets each new
    /// session. Dropping the future leaves the session ready for another transport.
    pub async fn serve<T: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        mut transport: T,
        mut started: impl FnMut(Channel),
    ) -> io::Result<Infallible> {
        let mut input = BytesMut::new();
        loop {
            let hello = next_greeting(&mut transport, &mut input).await?;
            let resumed = self.current.clone().filter(|channel| {
                channel.with(|it| it.terms.id == hello.session && it.rewind(hello.received).is_ok())
            });
            let session = if resumed.is_some() { hello.session } else { 0 };
            let channel = match resumed {
                Some(channel) => channel,
                None => self.replace(&hello).inspect(|channel| started(channel.clone()))?,
            };
            let (tag, received) = channel.with(|session| (session.terms.tag, session.received));
            let answer = Greeting {
                version: VERSION,
                capabilities: CAPABILITIES,
                nonce: hello.nonce,
                session,
                received,
                tag,
            };
            match exchange(&mut transport, &mut input, &channel, &answer.encode()).await {
                LinkError::Broken(error) => return Err(error),
                LinkError::Garbage => {}
                error => channel.close(Arc::new(error)),
            }
        }
    }

    fn replace(&mut self, hello: &Greeting) -> io::Result<Channel> {
        // Stale payload may imitate a greeting, but cannot know a tag that is chosen only now.
        let id = hello.session;
        let capabilities = hello.capabilities;
        let tag = random()?;
        let channel = Channel::new(Session::new(Terms { id, tag, capabilities, is_host: false }));
        if let Some(old) = self.current.replace(channel.clone()) {
            old.close(Arc::new(LinkError::SessionEnded));
        }
        Ok(channel)
    }
}

async fn exchange<T: AsyncRead + AsyncWrite + Unpin>(
    transport: &mut T,
    input: &mut BytesMut,
    channel: &Channel,
    preamble: &[u8],
) -> LinkError {
    let (mut reader, mut writer) = tokio::io::split(transport);
    let receive = async {
        loop {
            channel.with(|session| session.receive(input))?;
            fill(&mut reader, input).await?;
        }
    };
    let send = async {
        writer.write_all(preamble).await?;
        while let Some(chunk) =
            poll_fn(|cx| channel.with(|session| session.poll_outgoing(cx))).await
        {
            writer.write_all(&chunk).await?;
        }
        Err(LinkError::SessionEnded)
    };
    let Err(error): Result<Infallible, LinkError> = tokio::select! {
        ended = receive => ended,
        ended = send => ended,
    };
    error
}

async fn next_greeting(
    reader: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
) -> io::Result<Greeting> {
    loop {
        if let Some(greeting) = Greeting::find(input) {
            return Ok(greeting);
        }
        fill(reader, input).await?;
    }
}

async fn fill(reader: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> io::Result<()> {
    // A large frame keeps its buffer, which so should have little else.
    if input.capacity() < MAX_FRAME.max(input.len() + 1) {
        input.reserve(MAX_FRAME.saturating_sub(input.len()) + READ_AHEAD);
    }
    match reader.read_buf(input).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

/// A random number with no zero byte, so that filler never completes a tag or a nonce.
fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    // A guest that has just booted must not wait for entropy. gVisor lacks that flag, and never waits.
    #[cfg(target_os = "linux")]
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::INSECURE)
        .or_else(|_| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    #[cfg(not(target_os = "linux"))]
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(u64::from_le_bytes(bytes.map(|byte| byte.max(1))))
}
