//! A run over WebSocket, which picks up where it was if the daemon restarts.
//!
//! Both directions are counted in bytes. A new connection asks for output from the offset that has arrived, and is
//! told how much input the run has had, so no byte is lost or repeated.

use std::{sync::Arc, time::Duration};

use berth_specs::{Name, Run, RunRequest, json::to_json};
use berth_supervisor::protocol::{Chunk, Outbox};
use futures_util::{SinkExt, StreamExt, future::BoxFuture, stream::SplitStream};
use tokio::{
    sync::mpsc,
    task::AbortHandle,
    time::{Instant, sleep},
};
use tokio_tungstenite::tungstenite::Message;

use crate::{
    api::{FromRun, MAX_MESSAGE, Status, ToRun},
    client::{ApiClient, Socket, flag, path},
    error::{ClientError, Result},
};

/// How long a daemon that has gone away is waited for.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const RECONNECT_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub enum RunEvent {
    /// First: the run's name, and the offset of the output that follows.
    Started {
        run: Name,
        offset: u64,
    },
    /// The connection broke and is back. What was [sent](RunStream::send) meanwhile is lost.
    Reconnected,
    Output(Chunk),
    /// The run's status has changed, such as its place in the queue.
    Status(Arc<Run>),
    /// The run has had more input, so there may be [room](RunStream::has_room) again.
    InputTaken,
    /// Last, after the last byte of output.
    End(Arc<Run>),
}

/// Dropping this hangs up, which ends a run that is not detached.
pub struct RunStream {
    client: ApiClient,
    state: State,
    /// Known once the daemon has taken the run.
    run: Option<Name>,
    /// Where the next output starts.
    offset: u64,
    takes_input: bool,
    /// Input that the run may not have had yet.
    outbox: Outbox,
    /// How much input the run had before this stream was opened.
    earlier_input: Option<u64>,
    is_input_closed: bool,
}

enum State {
    Connected(Connection),
    /// Kept across calls, since hanging up on a connection that is half made could end the run.
    Reconnecting(BoxFuture<'static, Result<Socket>>),
    Ended(Arc<Run>),
}

impl RunStream {
    /// Opens a WebSocket route, such as `conversations/NAME/run` with a `request`, or `runs/NAME/attach` with none.
    /// `takes_input` says whether the request or the route has asked for the run's input.
    pub async fn open(
        client: &ApiClient,
        route: &str,
        request: Option<&RunRequest>,
        takes_input: bool,
    ) -> Result<Self> {
        let request = request.map(to_json);
        if request.as_ref().is_some_and(|it| it.len() > MAX_MESSAGE) {
            return Err(ClientError::RunTooLarge);
        }
        let connection = Connection::new(client.socket(route).await?);
        if let Some(request) = request {
            connection.send(Message::text(request));
        }
        Ok(Self {
            client: client.clone(),
            state: State::Connected(connection),
            run: None,
            offset: 0,
            takes_input,
            outbox: Outbox::default(),
            earlier_input: None,
            is_input_closed: !takes_input,
        })
    }

    /// What happens next. Input makes progress only while this is being called. Safe to cancel.
    pub async fn next(&mut self) -> Result<RunEvent> {
        loop {
            let message = match &mut self.state {
                State::Connected(connection) => connection.incoming.next().await,
                State::Reconnecting(socket) => {
                    match socket.await {
                        Ok(socket) => self.state = State::Connected(Connection::new(socket)),
                        Err(error) => {
                            // A caller who asks again gets a new attempt.
                            self.reconnect()?;
                            return Err(error);
                        }
                    }
                    continue;
                }
                State::Ended(run) => return Ok(RunEvent::End(run.clone())),
            };
            match message {
                Some(Ok(Message::Binary(tagged))) => {
                    if let Some(chunk) = Chunk::from_tagged(tagged) {
                        self.offset += chunk.size();
                        return Ok(RunEvent::Output(chunk));
                    }
                }
                Some(Ok(Message::Text(text))) => {
                    // One that cannot be read is from a newer daemon.
                    if let Ok(message) = serde_json::from_str(&text) {
                        return self.receive(message);
                    }
                }
                Some(Ok(_)) => {}
                None | Some(Err(_)) => self.reconnect()?,
            }
        }
    }

    /// Whether more input should be written now. What is written is kept in memory until the run has had it.
    pub fn has_room(&self) -> bool {
        self.outbox.has_room()
    }

    /// Gives the run a chunk of `Channel::Stdin`, of at most [`MAX_CHUNK`](crate::MAX_CHUNK) bytes.
    pub fn write(&mut self, chunk: Chunk) {
        self.outbox.push(chunk);
        self.send_input();
    }

    /// Ends the run's input after what has been written.
    pub fn close_input(&mut self) {
        self.is_input_closed = true;
        self.send_input();
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected(_))
    }

    /// Resizes, signals or kills the run, if the daemon is [connected](Self::is_connected).
    pub fn send(&self, order: &ToRun) {
        if let State::Connected(connection) = &self.state {
            connection.send(Message::text(to_json(order)));
        }
    }

    fn receive(&mut self, message: FromRun) -> Result<RunEvent> {
        match message {
            FromRun::Started { run, offset } => {
                self.offset = offset;
                match self.run.replace(run.clone()) {
                    None => Ok(RunEvent::Started { run, offset }),
                    Some(_) => Ok(RunEvent::Reconnected),
                }
            }
            FromRun::Status { run } => Ok(RunEvent::Status(run)),
            FromRun::Input { offset } => {
                self.acknowledge_input(offset)?;
                Ok(RunEvent::InputTaken)
            }
            FromRun::End { run } => {
                self.state = State::Ended(run.clone());
                Ok(RunEvent::End(run))
            }
            FromRun::Error { status } => Err(status.into()),
        }
    }

    /// The first acknowledgement on a connection says where to send from.
    fn acknowledge_input(&mut self, offset: u64) -> Result<()> {
        let ours = offset.saturating_sub(*self.earlier_input.get_or_insert(offset));
        if let State::Connected(connection) = &mut self.state
            && connection.input == InputState::Waiting
        {
            self.outbox
                .rewind(ours)
                .map_err(|_| ClientError::InputShared)?;
            connection.input = InputState::Flowing;
        }
        self.outbox.acknowledge(ours);
        self.send_input();
        Ok(())
    }

    fn send_input(&mut self) {
        let State::Connected(connection) = &mut self.state else {
            return;
        };
        if connection.input != InputState::Flowing {
            return;
        }
        while let Some(chunk) = self.outbox.next_unsent() {
            connection.send(Message::Binary(chunk.into_tagged()));
        }
        if self.is_input_closed {
            connection.input = InputState::Closed;
            self.send(&ToRun::Eof);
        }
    }

    fn reconnect(&mut self) -> Result<()> {
        let run = self.run.clone().ok_or(ClientError::RunNotTaken)?;
        let query = [
            ("offset", Some(self.offset.to_string())),
            ("stdin", flag(self.takes_input)),
        ];
        let route = path(format_args!("runs/{run}/attach"), &query);
        self.state = State::Reconnecting(Box::pin(attach_again(self.client.clone(), run, route)));
        Ok(())
    }
}

async fn attach_again(client: ApiClient, run: Name, route: String) -> Result<Socket> {
    let deadline = Instant::now() + RECONNECT_TIMEOUT;
    loop {
        match client.socket(&route).await {
            Ok(socket) => return Ok(socket),
            Err(ClientError::Status(Status { code: 404, .. })) => {
                return Err(ClientError::RunGone(run));
            }
            Err(refused @ ClientError::Status(_)) => return Err(refused),
            Err(error) if Instant::now() > deadline => {
                return Err(ClientError::LostTouch {
                    run,
                    source: error.into(),
                });
            }
            Err(_) => sleep(RECONNECT_DELAY).await,
        }
    }
}

/// One WebSocket. Sending has a task of its own, so that neither direction ever waits for the other.
struct Connection {
    incoming: SplitStream<Socket>,
    outgoing: mpsc::UnboundedSender<Message>,
    sender: AbortHandle,
    input: InputState,
}

#[derive(PartialEq, Eq)]
enum InputState {
    /// The daemon has not yet said how much input the run has had.
    Waiting,
    Flowing,
    Closed,
}

impl Connection {
    fn new(socket: Socket) -> Self {
        let (mut sink, incoming) = socket.split();
        let (outgoing, mut queued) = mpsc::unbounded_channel();
        let sender = tokio::spawn(async move {
            while let Some(message) = queued.recv().await {
                if sink.send(message).await.is_err() {
                    return;
                }
            }
        });
        Self {
            incoming,
            outgoing,
            sender: sender.abort_handle(),
            input: InputState::Waiting,
        }
    }

    /// A broken connection shows when it is read.
    fn send(&self, message: Message) {
        self.outgoing.send(message).ok();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.sender.abort();
    }
}
