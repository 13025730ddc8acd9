//! The signals that sbx catches while a command runs.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub const RESIZED: u8 = libc::SIGWINCH as u8;

// These numbers go to a guest as they are, so they must be Linux's.
const _: () = assert!(matches!(
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGPIPE, libc::SIGTERM, libc::SIGWINCH],
    [1, 2, 3, 9, 13, 15, 28]
));

pub struct Signals(Vec<(u8, Signal)>);

impl Signals {
    /// Those that we were started ignoring, as under `nohup`, stay ignored.
    pub fn catch() -> io::Result<Self> {
        let numbers = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGWINCH].into_iter();
        let wanted = numbers.filter(|number| !sbx_host::process::ignores_signal(*number));
        wanted
            .map(|number| Ok((number as u8, signal(SignalKind::from_raw(number))?)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub async fn next(&mut self) -> u8 {
        self.first_of(|_| true).await
    }

    /// Leaves a change of size for `next`.
    pub async fn ending(&mut self) -> u8 {
        self.first_of(|number| number != RESIZED).await
    }

    async fn first_of(&mut self, is_wanted: fn(u8) -> bool) -> u8 {
        poll_fn(|cx| {
            let arrived = self.0.iter_mut().find_map(|(number, signal)| {
                (is_wanted(*number) && signal.poll_recv(cx).is_ready()).then_some(*number)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
