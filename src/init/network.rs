//! Intercepts every outgoing connection and hands it to the host's proxy, and accepts the host's forwarded ports.

use crate::addresses::{Addresses, Change};
use crate::dns::Names;
use anyhow::{Context, Result};
use sbx_protocol::channel::{Channel, Port, Stream};
use sbx_protocol::{GUEST_ADDRESS, GuestRequest, SSH_AGENT_SOCKET, relay};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixListener};
use tokio::sync::{mpsc, watch};
use tracing::debug;

/// So many fit in one message, even if each byte is escaped.
const NAMES_AT_ONCE: usize = 12;
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Network {
    dns: UdpSocket,
    listener: TcpListener,
    steering: crate::sk_lookup::Steering,
    addresses: Addresses,
}

impl Network {
    pub fn prepare() -> Result<Self> {
        crate::routes::install().context("cannot add routes")?;
        let (listener, steering) = crate::sk_lookup::catch_all().context("cannot catch connections")?;
        steering.exempt(GUEST_ADDRESS)?;
        let addresses = Addresses::watch().context("cannot watch the addresses")?;
        let dns = std::net::UdpSocket::bind((GUEST_ADDRESS, 53))?;
        dns.set_nonblocking(true)?;
        Ok(Self { dns: dns.try_into()?, listener: listener.try_into()?, steering, addresses })
    }

    pub async fn serve(mut self, channel: watch::Receiver<Channel>) {
        let mut names = Names::default();
        let mut packet = [0; 1500];
        let (looked_up, queue) = mpsc::channel(1024);
        tokio::spawn(report_look_ups(channel.clone(), queue));
        loop {
            tokio::select! {
                query = self.dns.recv_from(&mut packet) => {
                    // A full queue drops the name: a flood of look-ups is not worth logging in full.
                    let report = |name| drop(looked_up.try_send(name));
                    if let Ok((length, client)) = query
                        && let Some(response) = names.respond(&packet[..length], report)
                        && let Err(error) = self.dns.send_to(&response, client).await
                    {
                        debug!("cannot send a DNS response: {error}");
                    }
                }
                change = self.addresses.next_change() => {
                    if let Some(change) = change {
                        self.follow(change);
                    }
                }
                accepted = self.listener.accept() => {
                    match accepted.and_then(|(client, _)| Ok((connect_request(&client, &names)?, client))) {
                        Ok((request, client)) => spawn_relay(&channel, request, client),
                        Err(error) => back_off(&error).await,
                    }
                }
            }
        }
    }

    fn follow(&self, change: Change) {
        let result = match change {
            Change::Added(address) => self.steering.exempt(address),
            Change::Removed(address) => self.steering.intercept(address),
        };
        if let Err(error) = result {
            debug!("cannot follow the guest's address ({change:?}): {error}");
        }
    }
}

/// The address that the client dialled is the accepted socket's own.
fn connect_request(client: &TcpStream, names: &Names) -> std::io::Result<GuestRequest> {
    let dialled = client.local_addr()?;
    let host = match dialled.ip().to_canonical() {
        IpAddr::V4(address) => names.name_of(address).map_or(address.to_string(), Into::into),
        IpAddr::V6(address) => address.to_string(),
    };
    // Without it the connection is only slower.
    let _ = client.set_nodelay(true);
    Ok(GuestRequest::Connect { host, port: dialled.port() })
}

/// After `accept` fails, as it does while init has no descriptor left.
async fn back_off(error: &std::io::Error) {
    debug!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(50)).await;
}

/// Tells the host of look-ups, for its log. Clients ask for a name several times at once, and that counts as one.
async fn report_look_ups(channel: watch::Receiver<Channel>, mut queue: mpsc::Receiver<String>) {
    let mut names = Vec::new();
    let mut last_name = String::new();
    let mut last_time = Instant::now();
    while queue.recv_many(&mut names, NAMES_AT_ONCE).await > 0 {
        names.retain(|name| {
            let is_repeat = *name == last_name && last_time.elapsed() <= Duration::from_secs(1);
            last_name.clone_from(name);
            last_time = Instant::now();
            !is_repeat
        });
        if !names.is_empty() {
            let request = GuestRequest::LookedUp(std::mem::take(&mut names));
            let sent = relay_to_host(channel.borrow().clone(), request, tokio::io::empty());
            if !matches!(tokio::time::timeout(REPORT_TIMEOUT, sent).await, Ok(Ok(()))) {
                debug!("the host did not take a report of look-ups");
            }
        }
    }
}

fn spawn_relay(channel: &watch::Receiver<Channel>, request: GuestRequest, client: impl Port) {
    let relayed = relay_to_host(channel.borrow().clone(), request, client);
    tokio::spawn(async move {
        if let Err(error) = relayed.await {
            debug!("a connection to the host failed: {error:#}");
        }
    });
}

async fn relay_to_host(channel: Channel, request: GuestRequest, client: impl Port) -> Result<()> {
    let mut stream = channel.open().await?;
    sbx_protocol::send(&mut stream, &request).await?;
    Ok(relay::join(client, stream).await?)
}

pub fn listen_for_ssh_agent(channel: watch::Receiver<Channel>) -> Result<()> {
    // Usually there is none. If one is left, `bind` reports it.
    let _ = std::fs::remove_file(SSH_AGENT_SOCKET);
    let listener = UnixListener::bind(SSH_AGENT_SOCKET)?;
    std::fs::set_permissions(SSH_AGENT_SOCKET, PermissionsExt::from_mode(0o666))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) => spawn_relay(&channel, GuestRequest::SshAgent, client),
                Err(error) => back_off(&error).await,
            }
        }
    });
    Ok(())
}

/// Connects a stream from the host to a local server, which may have bound either address of `localhost`.
pub async fn forward_port(port: u16, stream: Stream) -> Result<()> {
    let addresses =
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|address| (address, port).into());
    let server = TcpStream::connect::<&[std::net::SocketAddr]>(&addresses).await?;
    server.set_nodelay(true)?;
    Ok(relay::join(stream, server).await?)
}
