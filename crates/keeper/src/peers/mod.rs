//! TCP links between keepers.
//!
//! Each keeper listens, and its worker puts an endpoint with the address and a public key in the
//! job's store. Then the worker looks for the endpoints of the neighbours, and the keeper dials
//! those that it finds. Of two neighbours at least the later finds the other, so nobody waits for
//! anybody. The earlier turns that call away, has its worker look in the store again, and calls
//! back: a link needs both ends to have read the other's key there. An endpoint from an earlier
//! attempt does no harm: it leads nowhere, and its successor calls.
//!
//! A link outlasts its connections: one that breaks or falls silent is dialled again, and the node
//! sees only a pause. The link ends when the other host answers that the keeper is not there.

mod connection;
mod endpoint;
pub(crate) mod interface;
mod link;
mod session;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use rankwatch_core::detect::links::{self, Peer};
use rankwatch_core::node::Event;
use rankwatch_core::protocol::peer_message::Message;
use rankwatch_core::types::ranks::Rank;
use rankwatch_core::{Time, protocol::wire};
use snow::TransportState;
use tracing::debug;

use connection::{Arrival, Connection, End, Hello, Identity};
use endpoint::Endpoint;
use link::{Link, LinkState};

use crate::copies::Route;
use crate::secure::{Credentials, KeyPair, Refusal};
use crate::sys::or_log::OrLog;

pub const LISTENER: Token = Token(100);
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// How long the other end of a connection has to prove itself.
const HANDSHAKE: Duration = Duration::from_secs(3);
/// How long a dial waits for the other host.
const CONNECT: Duration = Duration::from_secs(1);
/// Callers can have one rank looked up in the store this often.
const LOOK_UP: Duration = Duration::from_millis(200);
/// More strangers than this push out the one that has waited longest.
const MOST_STRANGERS: usize = 128;
/// Has room for a last packet that is lost three times.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// It called, and has not proven itself.
    Stranger,
    Called(Rank),
    Caller(Rank),
}

/// What a call needs from the rest of the keeper.
pub enum Call {
    /// The worker is to read this neighbour's endpoint in the store.
    LookUp(Rank),
    /// This neighbour has proven itself on a connection for copies.
    Copies(Rank, TcpStream, Box<TransportState>),
}

pub struct Peers {
    me: Identity,
    neighbours: Vec<Rank>,
    listener: TcpListener,
    registry: Registry,
    connections: BTreeMap<Token, (Role, Connection)>,
    links: BTreeMap<Rank, Link>,
    last_token: usize,
    looked_up_at: BTreeMap<Rank, Time>,
    calls: Vec<Call>,
}

fn listen(host: SocketAddr, ports: Option<RangeInclusive<u16>>) -> io::Result<TcpListener> {
    let mut error = io::Error::other("the port range is empty");
    for port in ports.unwrap_or(0..=0) {
        let mut address = host;
        address.set_port(port);
        match TcpListener::bind(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) => error = io::Error::other(format!("cannot listen on {address}: {cause}")),
        }
    }
    Err(error)
}

impl Peers {
    pub fn open(
        registry: &Registry,
        me: Peer,
        world_size: u32,
        store_host: Option<&str>,
        ports: Option<RangeInclusive<u16>>,
        token: Vec<u8>,
    ) -> io::Result<Self> {
        let mut listener = listen(interface::choose(store_host, world_size)?, ports)?;
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        let credentials = Credentials::new(KeyPair::generate()?, &token);
        let (address, key) = (listener.local_addr()?, credentials.public_key());
        let endpoint = Endpoint { rank: me.rank, address, key };
        debug!(address = %endpoint.address, "listening for peers");
        Ok(Self {
            neighbours: links::neighbours(me.rank, world_size),
            me: Identity {
                hello: Hello { peer: me, endpoint },
                credentials,
                listed: BTreeMap::new(),
            },
            listener,
            registry: registry.try_clone()?,
            connections: BTreeMap::new(),
            links: BTreeMap::new(),
            last_token: LISTENER.0,
            looked_up_at: BTreeMap::new(),
            calls: Vec::new(),
        })
    }

    pub fn endpoint(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(&self.me.hello.endpoint).ok()
    }

    /// The neighbours with which there has never been a link.
    pub fn unlinked(&self) -> Vec<Rank> {
        self.neighbours.iter().copied().filter(|rank| self.is_unlinked(*rank)).collect()
    }

    fn is_unlinked(&self, rank: Rank) -> bool {
        self.neighbours.contains(&rank)
            && self.links.get(&rank).is_none_or(|link| link.state == LinkState::Untried)
    }

    /// How to send copies to a neighbour that has been linked.
    pub fn route(&self, to: Rank) -> Option<Route> {
        let link = self.links.get(&to).filter(|link| link.state != LinkState::Untried)?;
        let Endpoint { address, key, .. } = link.endpoint;
        Some(Route { address, key, me: self.me.credentials.clone() })
    }

    pub fn take_calls(&mut self) -> Vec<Call> {
        std::mem::take(&mut self.calls)
    }

    /// Takes an endpoint that the worker has read in the store. A linked rank keeps its key.
    pub fn dial(&mut self, now: Time, endpoint: &[u8]) {
        if let Ok(endpoint) = postcard::from_bytes::<Endpoint>(endpoint)
            && self.is_unlinked(endpoint.rank)
        {
            let rank = endpoint.rank;
            self.me.listed.insert(rank, endpoint.key);
            self.link_for(endpoint);
            self.dial_if_due(now, rank);
        }
    }

    fn look_up(&mut self, now: Time, rank: Rank) {
        let is_due = self.looked_up_at.get(&rank).is_none_or(|at| now >= *at + LOOK_UP);
        if is_due && self.is_unlinked(rank) {
            self.looked_up_at.insert(rank, now);
            self.calls.push(Call::LookUp(rank));
        }
    }

    /// `None` if another keeper has had that rank: this one is of another attempt.
    fn link_for(&mut self, endpoint: Endpoint) -> Option<&mut Link> {
        let link = self.links.entry(endpoint.rank).or_insert_with(|| Link::new(endpoint.clone()));
        if link.endpoint != endpoint && link.state == LinkState::Untried {
            let stale = std::mem::replace(link, Link::new(endpoint.clone()));
            self.connections.retain(|token, _| !stale.dials.contains(token));
        }
        (link.endpoint == endpoint && link.state != LinkState::Gone).then_some(link)
    }

    fn dial_if_due(&mut self, now: Time, rank: Rank) -> Option<()> {
        let link = self.links.get_mut(&rank)?;
        // A second call does not speed up a keeper that is stopped or busy.
        let is_connected = |token| {
            self.connections.get(token).is_some_and(|(_, connection)| connection.is_connected())
        };
        (!link.dials.iter().any(is_connected) && link.takes_a_dial(now)).then_some(())?;
        debug!(rank, address = %link.endpoint.address, "dialling");
        let connection = Connection::dial(now, &link.endpoint, &self.me)?;
        let token = self.add(Role::Called(rank), connection)?;
        self.links.get_mut(&rank)?.dials.push(token);
        Some(())
    }

    fn add(&mut self, role: Role, mut connection: Connection) -> Option<Token> {
        self.last_token += 1;
        let token = Token(self.last_token);
        self.registry.register(&mut connection.socket, token, BOTH_WAYS).ok()?;
        self.connections.insert(token, (role, connection));
        Some(token)
    }

    fn accept(&mut self, now: Time) {
        // Half the room a turn, so that a keeper among the callers is heard before it is pushed
        // out.
        for _ in 0..MOST_STRANGERS / 2 {
            let Ok((socket, _)) = self.listener.accept() else { return };
            let strangers =
                self.connections.iter().filter(|(_, (role, _))| *role == Role::Stranger);
            let strangers: Vec<_> = strangers.map(|(token, _)| *token).collect();
            if strangers.len() >= MOST_STRANGERS {
                self.connections.remove(&strangers[0]);
            }
            self.add(Role::Stranger, Connection::accepted(now, socket));
        }
        self.registry
            .reregister(&mut self.listener, LISTENER, Interest::READABLE)
            .or_log("poll the listener again");
    }

    pub fn serve(&mut self, now: Time, token: Token) -> Vec<Event> {
        if token == LISTENER {
            self.accept(now);
        }
        let (mut arrivals, mut events) = (Vec::new(), Vec::new());
        let Some((_, connection)) = self.connections.get_mut(&token) else { return events };
        let mut outcome = connection.serve(&self.me, &mut arrivals);
        if outcome == Ok(true) {
            self.registry
                .reregister(&mut connection.socket, token, BOTH_WAYS)
                .or_log("poll a connection again");
        }
        let sound = arrivals.into_iter().try_for_each(|arrival| match arrival {
            Arrival::Hello(hello) => self.admit(now, token, *hello, &mut events),
            Arrival::Unlisted(rank) => {
                self.look_up(now, rank);
                Some(())
            }
            Arrival::Copies(rank, cipher) => {
                let (_, mut connection) = self.connections.remove(&token)?;
                self.registry.deregister(&mut connection.socket).ok()?;
                self.calls.push(Call::Copies(rank, connection.socket.into(), cipher));
                Some(())
            }
            Arrival::Message(stamp, message) => {
                let (Role::Called(from) | Role::Caller(from), _) = *self.connections.get(&token)?
                else {
                    return None;
                };
                let link = self.links.get_mut(&from)?;
                link.heard_at = now;
                events.extend(link.session.receive(stamp).then_some(Event::Heard(from, *message)));
                Some(())
            }
        });
        if sound.is_none() {
            outcome = Err(End::Broken);
        }
        if let Err(end) = outcome {
            if let End::Refused(Refusal::Obstacle(obstacle)) = end {
                events.push(Event::Obstructed(obstacle));
            }
            events.extend(self.close(now, token, end));
        }
        events
    }

    /// Makes a connection whose other end has proven itself the one that its link writes to.
    fn admit(
        &mut self,
        now: Time,
        token: Token,
        hello: Hello,
        events: &mut Vec<Event>,
    ) -> Option<()> {
        let Hello { peer, endpoint } = hello;
        let role = match self.connections.get(&token)?.0 {
            Role::Stranger if self.neighbours.contains(&peer.rank) => Role::Caller(peer.rank),
            role if role == Role::Called(peer.rank) => role,
            _ => return None,
        };
        (endpoint.rank == peer.rank).then_some(())?;
        self.link_for(endpoint)?;
        self.connections.retain(|other, (other_role, _)| *other == token || *other_role != role);
        let link = self.links.get_mut(&peer.rank)?;
        link.dials.retain(|other| *other != token && self.connections.contains_key(other));
        link.open.retain(|other| self.connections.contains_key(other));
        link.open.push(token);
        debug!(?role, connection = token.0, "a connection is proven");
        link.heard_at = now;

        let (known_as, connection) = self.connections.get_mut(&token)?;
        if std::mem::replace(known_as, role) == Role::Stranger {
            connection.greet(&self.me);
        }
        link.session.unconfirmed().for_each(|(stamp, frame)| connection.send(stamp, frame));
        if std::mem::replace(&mut link.state, LinkState::Linked) == LinkState::Untried {
            events.push(Event::Linked(peer));
        }
        Some(())
    }

    fn close(&mut self, now: Time, token: Token, end: End) -> Option<Event> {
        let (role, _) = self.connections.remove(&token)?;
        debug!(?role, connection = token.0, ?end, "a connection has ended");
        let (Role::Called(rank) | Role::Caller(rank)) = role else { return None };
        let link = self.links.get_mut(&rank)?;
        let was_written_to = link.open.last() == Some(&token);
        link.open.retain(|other| *other != token);
        link.dials.retain(|other| *other != token);
        match (end, link.state) {
            (End::Refused(Refusal::Absent | Refusal::Obstacle(_)), LinkState::Untried) => {
                self.connections.retain(|_, (other_role, _)| *other_role != role);
                self.links.remove(&rank);
            }
            // A firewall can refuse new connections and let an old one live, and a dead keeper's
            // last words may still be unread. The old connections settle both.
            (End::Refused(Refusal::Absent), LinkState::Linked) if link.open.is_empty() => {
                link.state = LinkState::Gone;
                link.session = Default::default();
                return Some(Event::Unlinked(rank));
            }
            _ => {
                if let Some(other) = link.open.last().filter(|_| was_written_to) {
                    let (_, other) = self.connections.get_mut(other)?;
                    link.session.unconfirmed().for_each(|(stamp, frame)| other.send(stamp, frame));
                }
                self.dial_if_due(now, rank);
            }
        }
        None
    }

    /// Ends the handshakes that have had their time, and dials where a link needs it.
    pub fn tend(&mut self, now: Time) {
        let links = &mut self.links;
        self.connections.retain(|token, (role, connection)| {
            let age = now.saturating_sub(connection.opened_at);
            let dials = match *role {
                Role::Stranger => return age < HANDSHAKE,
                Role::Called(rank) => links.get_mut(&rank).map(|link| &mut link.dials),
                Role::Caller(_) => None,
            };
            let Some(dials) = dials.filter(|dials| dials.contains(token)) else { return true };
            let hopeful = age < CONNECT || (age < HANDSHAKE && connection.is_connected());
            if !hopeful {
                debug!(?role, connection = token.0, "a dial has timed out");
            }
            dials.retain(|other| hopeful || other != token);
            hopeful
        });
        for index in 0..self.neighbours.len() {
            self.dial_if_due(now, self.neighbours[index]);
        }
    }

    pub fn send(&mut self, to: &[Rank], message: &Message) {
        let Ok(frame) = wire::encode(message).map(Rc::<[u8]>::from) else { return };
        let fleeting = matches!(message, Message::Heartbeat);
        for rank in to {
            let link = self.links.get_mut(rank).filter(|link| link.state == LinkState::Linked);
            let Some(Link { session, open, .. }) = link else { continue };
            let stamp =
                if fleeting { Some(session.unnumbered()) } else { session.keep(frame.clone()) };
            let Some(stamp) = stamp else {
                self.give_up(*rank);
                continue;
            };
            if let Some((_, connection)) =
                open.last().and_then(|token| self.connections.get_mut(token))
                && !(fleeting && connection.is_congested())
            {
                connection.send(stamp, &frame);
            }
        }
    }

    /// Ends a link whose other end has confirmed nothing for too long. That proves no death, so
    /// both nodes only see a link that stays silent, and go by the others.
    fn give_up(&mut self, rank: Rank) {
        debug!(rank, "giving up a link that confirms nothing");
        let roles = [Role::Called(rank), Role::Caller(rank)];
        self.connections.retain(|_, (role, _)| !roles.contains(role));
        if let Some(link) = self.links.get_mut(&rank) {
            *link = Link::new(link.endpoint.clone());
            link.state = LinkState::Gone;
        }
    }

    /// Gives the last messages time to arrive: closing with unread input resets the connection.
    pub fn leave(mut self, now: Time) {
        drop(self.listener);
        let deadline = Instant::now() + LINGER;
        let answering = self.links.into_values().filter(|link| !link.is_silent(now));
        let open: Vec<_> = answering.flat_map(|link| link.open).collect();
        self.connections.retain(|token, _| open.contains(token));
        while !self.connections.is_empty() && Instant::now() < deadline {
            self.connections.retain(|_, (_, connection)| connection.wind_down());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
