//! Catches every outgoing connection and asks the host to carry it, and takes those that the host brings.

use crate::addresses::Addresses;
use crate::dns::Names;
use anyhow::{Context, Result};
use sbx_protocol::channel::{Channel, Port, Stream};
use sbx_protocol::{GUEST_ADDRESS, GuestRequest, SSH_AGENT_SOCKET, relay};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::time::Instant;
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixListener};
use tokio::sync::mpsc;
use tokio::sync::watch;

/// So many fit in one message, even if each byte is escaped.
const NAMES_AT_ONCE: usize = 12;

pub struct Network {
    dns: UdpSocket,
    caught: TcpListener,
    steering: crate::sk_lookup::Steering,
    addresses: Addresses,
}

impl Network {
    pub fn prepare() -> Result<Self> {
        crate::routes::install().context("cannot add routes")?;
        let (caught, steering) = crate::sk_lookup::catch_all().context("cannot catch connections")?;
        steering.spare(GUEST_ADDRESS, true)?;
        let addresses = Addresses::watch().context("cannot watch the addresses")?;
        let dns = std::net::UdpSocket::bind((GUEST_ADDRESS, 53))?;
        dns.set_nonblocking(true)?;
        Ok(Self { dns: dns.try_into()?, caught: caught.try_into()?, steering, addresses })
    }

    pub async fn serve(mut self, channel: watch::Receiver<Channel>) {
        let (mut names, mut packet, (looked_up, queue)) = (Names::default(), [0; 1500], mpsc::channel(1024));
        tokio::spawn(report(channel.clone(), queue));
        loop {
            tokio::select! {
                query = self.dns.recv_from(&mut packet) => {
                    if let Ok((length, client)) = query && let Some(answer) = names.answer(&packet[..length], |name| drop(looked_up.try_send(name))) {
                        let _ = self.dns.send_to(&answer, client).await;
                    }
                }
                changes = self.addresses.changes() => {
                    changes.into_iter().for_each(|(address, is_own)| drop(self.steering.spare(address, is_own)));
                }
                caught = self.caught.accept() => match caught.and_then(|(client, _)| Ok((client.local_addr()?, client))) {
                    Ok((dialled, client)) => {
                        let host = match dialled.ip().to_canonical() {
                            IpAddr::V4(address) => names.name_of(address).map_or(address.to_string(), Into::into),
                            IpAddr::V6(address) => address.to_string(),
                        };
                        let _ = client.set_nodelay(true);
                        tokio::spawn(carry(channel.borrow().clone(), GuestRequest::Connect { host, port: dialled.port() }, client));
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
            }
        }
    }
}

/// Tells the host of look-ups, for its log. Clients ask for a name several times at once, and that counts as one.
async fn report(channel: watch::Receiver<Channel>, mut queue: mpsc::Receiver<String>) {
    let (mut names, mut last) = (Vec::new(), (String::new(), Instant::now()));
    while queue.recv_many(&mut names, NAMES_AT_ONCE).await > 0 {
        names.retain(|name| {
            let (before, when) = std::mem::replace(&mut last, (name.clone(), Instant::now()));
            before != *name || when.elapsed() > Duration::from_secs(1)
        });
        if !names.is_empty() {
            let sent =
                carry(channel.borrow().clone(), GuestRequest::LookedUp(std::mem::take(&mut names)), tokio::io::empty());
            let _ = tokio::time::timeout(Duration::from_secs(5), sent).await;
        }
    }
}

async fn carry(channel: Channel, wish: GuestRequest, client: impl Port) -> Result<()> {
    let mut stream = channel.open().await?;
    sbx_protocol::send(&mut stream, &wish).await?;
    Ok(relay::join(client, stream).await?)
}

pub fn offer_ssh_agent(channel: watch::Receiver<Channel>) -> Result<()> {
    let _ = std::fs::remove_file(SSH_AGENT_SOCKET);
    let listener = UnixListener::bind(SSH_AGENT_SOCKET)?;
    std::fs::set_permissions(SSH_AGENT_SOCKET, PermissionsExt::from_mode(0o666))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(carry(channel.borrow().clone(), GuestRequest::SshAgent, client))),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
    Ok(())
}

/// A server that says `localhost` may have bound either address.
pub async fn bring_in(port: u16, stream: Stream) -> Result<()> {
    let addresses =
        [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|address| (address, port).into());
    let server = TcpStream::connect::<&[std::net::SocketAddr]>(&addresses).await?;
    server.set_nodelay(true)?;
    Ok(relay::join(stream, server).await?)
}
