//! Catches every outgoing TCP connection and asks the host to carry it.

use super::dns::Names;
use crate::protocol::channel::Channel;
use crate::protocol::{self, Connect, GUEST_ADDRESS, relay};
use anyhow::{Context, Result};
use std::net::IpAddr;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

pub struct Network {
    dns: UdpSocket,
    caught: TcpListener,
    _steering: super::steer::Steering,
}

impl Network {
    pub fn prepare() -> Result<Self> {
        super::routes::install().context("cannot add routes")?;
        let (caught, steering) = super::steer::catch_all().context("cannot catch connections")?;
        let dns = std::net::UdpSocket::bind((GUEST_ADDRESS, 53))?;
        dns.set_nonblocking(true)?;
        Ok(Self { dns: dns.try_into()?, caught: caught.try_into()?, _steering: steering })
    }

    pub async fn serve(self, channel: Channel) {
        let (mut names, mut packet) = (Names::default(), [0; 1500]);
        loop {
            tokio::select! {
                query = self.dns.recv_from(&mut packet) => {
                    if let Ok((length, client)) = query && let Some(answer) = names.answer(&packet[..length]) {
                        let _ = self.dns.send_to(&answer, client).await;
                    }
                }
                caught = self.caught.accept() => match caught.and_then(|(client, _)| Ok((client.local_addr()?, client))) {
                    Ok((dialled, client)) => {
                        let host = match dialled.ip().to_canonical() {
                            IpAddr::V4(address) => names.name_of(address).map_or(address.to_string(), Into::into),
                            IpAddr::V6(address) => address.to_string(),
                        };
                        tokio::spawn(carry(channel.clone(), Connect { host, port: dialled.port() }, client));
                    }
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
            }
        }
    }
}

async fn carry(channel: Channel, wish: Connect, client: TcpStream) -> Result<()> {
    client.set_nodelay(true)?;
    let mut stream = channel.open().await?;
    protocol::send(&mut stream, &wish).await?;
    Ok(relay::join(client, stream).await?)
}
