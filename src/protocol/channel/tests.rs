use super::table::Table;
use super::wire::{Header, Kind, MAX_DATA, STREAMS_PER_SIDE, StreamId, Violation, WINDOW};
use super::*;
use proptest::prelude::*;
use std::time::Duration;
use tokio::io::DuplexStream;
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Under a paused clock, it passes only once nothing else can happen.
const QUIET: Duration = Duration::from_secs(1);

async fn pair(pipe_size: usize) -> ((Channel, Incoming), (Channel, Incoming)) {
    let (host, guest) = tokio::io::duplex(pipe_size);
    let (host, guest) = tokio::join!(Channel::to_guest(host), Channel::to_host(guest));
    (host.unwrap(), guest.unwrap())
}

/// The host's side, and the port of a guest that sends what it likes.
async fn with_raw_guest() -> (Channel, Incoming, DuplexStream) {
    let (host, mut guest) = tokio::io::duplex(1024);
    guest.write_all(GREETING).await.unwrap();
    let (channel, incoming) = Channel::to_guest(host).await.unwrap();
    (channel, incoming, guest)
}

async fn next_header(port: &mut DuplexStream) -> Header {
    let mut header = [0; Header::SIZE];
    port.read_exact(&mut header).await.unwrap();
    let header = Header::decode(header).unwrap();
    port.read_exact(&mut payload(header.kind)).await.unwrap();
    header
}

fn payload(kind: Kind) -> Vec<u8> {
    if let Kind::Data(length) = kind { vec![0; length as usize] } else { Vec::new() }
}

async fn echo(mut incoming: Incoming) {
    while let Some(stream) = incoming.recv().await {
        tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(stream);
            tokio::io::copy(&mut reader, &mut writer).await.unwrap();
        });
    }
}

/// Writes pieces of these sizes, and checks what comes back.
async fn round_trip(channel: Channel, seed: usize, sizes: Vec<usize>) {
    let sent = Vec::from_iter((seed..seed + sizes.iter().sum::<usize>()).map(|index| (index % 251) as u8));
    let (mut reader, mut writer) = tokio::io::split(channel.open().await.unwrap());
    let write = async {
        let mut rest = &sent[..];
        for size in sizes {
            writer.write_all(rest.split_off(..size).unwrap()).await.unwrap();
        }
        writer.shutdown().await.unwrap();
    };
    let mut received = Vec::new();
    tokio::join!(write, reader.read_to_end(&mut received)).1.unwrap();
    assert!(received == sent, "{} bytes came back, of {}", received.len(), sent.len());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_nobody_reads_does_not_hold_up_another() {
    let ((host, mut at_host), (guest, mut at_guest)) = pair(1 << 16).await;
    let mut flood = guest.open().await.unwrap();
    let flooding = tokio::spawn(async move { flood.write_all(&vec![0; WINDOW as usize + 1]).await });
    let _unread = at_host.recv().await.unwrap();
    sleep(QUIET).await;
    host.open().await.unwrap().write_all(b"x").await.unwrap();
    assert_eq!(at_guest.recv().await.unwrap().read_u8().await.unwrap(), b'x');
    assert!(!flooding.is_finished());
}

#[tokio::test]
async fn a_writer_is_not_stranded_by_a_peer_that_responds_and_leaves() {
    let ((_host, mut at_host), (guest, _at_guest)) = pair(1 << 16).await;
    tokio::spawn(async move {
        while let Some(mut stream) = at_host.recv().await {
            stream.write_all(b"no").await.unwrap();
            stream.shutdown().await.unwrap();
        }
    });
    for round in 0..3 * STREAMS_PER_SIDE {
        let mut stream = guest.open().await.unwrap();
        stream.write_all(&vec![0; if round == 0 { 4 << 20 } else { 1 }]).await.unwrap();
        let mut response = Vec::new();
        stream.read_to_end(&mut response).await.unwrap();
        assert_eq!(response, b"no");
    }
}

#[tokio::test]
async fn a_writer_learns_that_its_peer_has_broken_off() {
    let ((_host, at_host), (guest, _at_guest)) = pair(1 << 16).await;
    drop(at_host);
    let error = guest.open().await.unwrap().write_all(&vec![0; 4 << 20]).await.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_for_one_frame_however_many_streams_are_busy() {
    let (host, _incoming, mut guest) = with_raw_guest().await;
    let mut terminal = host.open().await.unwrap();
    for _ in 0..10 {
        let mut download = host.open().await.unwrap();
        tokio::spawn(async move { download.write_all(&vec![0; 1 << 20]).await });
    }
    sleep(QUIET).await;
    terminal.write_all(b"k").await.unwrap();
    let mut lengths = Vec::new();
    while lengths.len() < 3 {
        if let Kind::Data(length) = next_header(&mut guest).await.kind {
            lengths.push(length);
        }
    }
    assert_eq!(lengths, [MAX_DATA, 1, MAX_DATA]);
}

#[tokio::test(start_paused = true)]
async fn a_side_with_all_its_streams_open_waits_and_the_other_does_not() {
    let ((host, at_host), (guest, _at_guest)) = pair(1 << 16).await;
    tokio::spawn(echo(at_host));
    let mut streams = Vec::new();
    for _ in 0..STREAMS_PER_SIDE {
        streams.push(guest.open().await.unwrap());
    }
    assert!(timeout(QUIET, guest.open()).await.is_err());
    assert!(host.open().await.is_ok());
    streams.pop();
    round_trip(guest, 0, vec![1]).await;
}

#[tokio::test]
async fn what_arrived_before_the_channel_ended_can_be_read() {
    let (host, mut incoming, mut guest) = with_raw_guest().await;
    let [open, data] = [Kind::Open, Kind::Data(2)].map(|kind| Header { id: 1, kind }.encode());
    guest.write_all(&[&open[..], &data, b"ab", &data, b"c"].concat()).await.unwrap();
    drop(guest);
    let mut stream = incoming.recv().await.unwrap();
    assert!(incoming.recv().await.is_none());
    let mut received = Vec::new();
    stream.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, b"ab");
    assert!(stream.write_all(b"x").await.is_err() && host.open().await.is_err());
}

#[tokio::test]
async fn a_guest_that_never_reads_cannot_pile_up_replies() {
    let (_host, incoming, mut guest) = with_raw_guest().await;
    drop(incoming);
    let frames = [Kind::Open, Kind::Close].map(|kind| Header { id: 1, kind }.encode()).concat().repeat(1 << 20);
    assert!(guest.write_all(&frames).await.is_err());
}

#[test]
fn streams_may_be_used_on_other_threads_than_the_channels() {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    runtime().block_on(async {
        let (host, guest) = tokio::net::UnixStream::pair().unwrap();
        let (_guest, at_guest) = Channel::to_host(guest).await.unwrap();
        let (host, _at_host) = Channel::to_guest(host).await.unwrap();
        tokio::spawn(echo(at_guest));
        let mut threads = JoinSet::new();
        for seed in 0..4 {
            let host = host.clone();
            let sizes = [1, 70_000, 300, 5000].repeat(5);
            let work = move |_| runtime().block_on(round_trip(host.clone(), seed, sizes.clone()));
            threads.spawn_blocking(move || (0..10).for_each(work));
        }
        threads.join_all().await;
    });
}

#[test]
fn each_violation_is_refused_at_its_frame_and_no_earlier() {
    use Kind::{Close, Credit, Data, End, Open};
    let quarter = Data(WINDOW / 4);
    let cases: [(StreamId, &[Kind], Violation); 9] = [
        (0, &[Open], Violation::CannotOpen),
        (1, &[Open, Open], Violation::CannotOpen),
        (1, &[Open, Close, Open], Violation::CannotOpen),
        (1, &[Data(1)], Violation::NotOpen),
        (1, &[Open, Close, Data(1)], Violation::NotOpen),
        (1, &[Open, End, Data(1)], Violation::DataAfterEnd),
        (1, &[Open, End, End], Violation::DataAfterEnd),
        (1, &[Open, quarter, quarter, quarter, quarter, Data(1)], Violation::DataWithoutCredit),
        (1, &[Open, Credit(1)], Violation::TooMuchCredit),
    ];
    for (id, kinds, violation) in cases {
        let mut table = Table::new(Side::Host);
        let refused = kinds.iter().map(|&kind| table.receive(Header { id, kind }, payload(kind)).err());
        assert_eq!(Vec::from_iter(refused), [vec![None; kinds.len() - 1], vec![Some(violation)]].concat());
    }
}

proptest! {
    #![proptest_config(sbx_testing::seeded(2000))]
    #[test]
    fn any_header_is_refused_or_within_the_limits(kind in 0u8..6, id in 0u16..4096, count in prop_oneof![0u32..2, 0..2 * WINDOW, any::<u32>()]) {
        let bytes = [&[kind][..], &id.to_be_bytes(), &count.to_be_bytes()].concat().try_into().unwrap();
        if let Ok(header) = Header::decode(bytes) {
            prop_assert_eq!(header.encode(), bytes);
            prop_assert!(usize::from(id) < 2 * STREAMS_PER_SIDE && payload(header.kind).len() <= MAX_DATA as usize);
        }
    }

    #[test]
    fn a_stream_never_holds_more_than_its_window(steps in prop::collection::vec(prop::option::weighted(0.7, prop_oneof![1..3u32, 1..=MAX_DATA]), 0..60)) {
        let mut table = Table::new(Side::Host);
        table.receive(Header { id: 1, kind: Kind::Open }, Vec::new()).unwrap();
        let mut credit = WINDOW;
        let mut held = 0;
        for step in steps {
            if let Some(length) = step {
                let kind = Kind::Data(length);
                let is_taken = table.receive(Header { id: 1, kind }, payload(kind)).is_ok();
                prop_assert_eq!(is_taken, length <= credit);
                if is_taken {
                    credit -= length;
                    held += length;
                }
            } else if let Some((chunk, more)) = table.get(1).unwrap().take() {
                held -= chunk.len() as u32;
                credit += more.unwrap_or(0);
            }
            prop_assert!(held + credit <= WINDOW && (held > 0 || credit > 0));
        }
    }
}

proptest! {
    #![proptest_config(sbx_testing::seeded(40))]
    #[test]
    fn every_stream_arrives_whole_and_in_order(
        pipe_size in prop_oneof![100..2000usize, 2000..300_000usize],
        streams in prop::collection::vec(prop::collection::vec(prop_oneof![0..100usize, 0..200_000usize], 0..10), 1..6),
    ) {
        Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
            let ((host, at_host), (guest, at_guest)) = pair(pipe_size).await;
            tokio::spawn(echo(at_host));
            tokio::spawn(echo(at_guest));
            let start = |(seed, sizes): (usize, _)| round_trip([&host, &guest][seed % 2].clone(), seed, sizes);
            let all = JoinSet::from_iter(streams.into_iter().enumerate().map(start));
            timeout(QUIET, all.join_all()).await.expect("a stream has stalled");
        });
    }
}
