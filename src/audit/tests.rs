//! Logs that are written, damaged and checked.

use crate::append::Writer;
use crate::verify::Fault::{self, *};
use crate::*;
use proptest::prelude::*;
use std::fs;
use std::time::SystemTime;

#[test]
fn a_page_starts_right_after_any_record_of_a_long_log() {
    let bench = Bench::new();
    bench.log.append("box", &vec![Event::new(Kind::Command, "start"); 3000]).unwrap();
    let page =
        |filter: &Filter, seq| Vec::from_iter(bench.log.page("box", filter, seq, 2).unwrap().iter().map(|it| it.seq));
    for seq in (0..3005).step_by(7) {
        assert_eq!(page(&Filter::default(), seq), [seq + 1, seq + 2]);
    }
    let requests = Filter { kinds: vec![Kind::Request], ..Filter::default() };
    assert_eq!([page(&requests, 5), page(&Filter::default(), 3006)], [vec![6], vec![]]);
}

struct Bench {
    _root: tempfile::TempDir,
    log: Log,
}

impl Bench {
    /// With six records in the log of `box`.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let bench = Self { log: Log::new(&Home::under(root.path())), _root: root };
        (0..6).for_each(|_| bench.add());
        bench
    }

    fn add(&self) {
        self.log.append("box", &[Event::new(Kind::Request, "sent").with("host", "a.test")]).unwrap();
    }

    fn file(&self) -> PathBuf {
        self.log.chain("box").path(1)
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<String>)) {
        let mut lines =
            Vec::from_iter(fs::read_to_string(self.file()).unwrap().split_inclusive('\n').map(String::from));
        change(&mut lines);
        fs::write(self.file(), lines.concat()).unwrap();
    }

    fn faults(&self) -> Vec<Fault> {
        self.log.verify(None).unwrap().findings.iter().map(|finding| finding.fault).collect()
    }

    fn actions(&self) -> Vec<String> {
        let mut reader = self.log.reader(Filter { sandbox: Some("box".into()), ..Filter::default() });
        let mut all = vec![];
        let each = |record: Record| {
            all.push(record.action);
            Ok(())
        };
        reader.read(each).unwrap();
        all
    }

    fn restart(&self) {
        let mut writer = Writer::open(self.log.chain("box"), self.log.key().unwrap()).unwrap();
        writer.head.boot = "earlier".into();
        writer.save_head().unwrap();
    }
}

fn age(path: &std::path::Path, days: u64) {
    fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(days * 24 * 3600)).unwrap();
}

#[test]
fn each_kind_of_tampering_is_named_and_later_records_do_not_hide_it() {
    type Change = fn(&mut Vec<String>);
    let cases: [(Change, Fault); 9] = [
        (|lines| lines[2] = lines[2].replace("a.test", "b.test"), Edited),
        (|lines| lines[5] = lines[5].replace("a.test", "longer.test"), Edited),
        (|lines| lines.push(lines[5].replace("\"seq\":6", "\"seq\":7")), Edited),
        (|lines| drop(lines.remove(2)), Removed),
        (|lines| drop(lines.remove(0)), Removed),
        (|lines| lines.swap(1, 3), Reordered),
        (|lines| lines.insert(4, lines[1].clone()), Reordered),
        (|lines| lines.truncate(4), CutOff),
        (|lines| lines.clear(), CutOff),
    ];
    for (change, fault) in cases {
        let bench = Bench::new();
        assert_eq!(bench.faults(), []);
        bench.edit(change);
        assert!(
            !bench.faults().is_empty() && bench.faults().iter().all(|found| *found == fault),
            "{:?}",
            bench.faults()
        );
        bench.add();
        assert!(!bench.log.verify(Some("box")).unwrap().ok, "{fault:?}");
    }
}

#[test]
fn a_head_or_a_whole_log_cannot_go_unnoticed() {
    for path in ["box/head", "box", "_all"] {
        let bench = Bench::new();
        let path = bench.log.folder.join(path);
        fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
        assert!(!bench.log.verify(None).unwrap().ok, "{path:?}");
        bench.add();
        assert!(!bench.log.verify(None).unwrap().ok, "{path:?}");
    }
}

#[test]
fn a_writer_that_is_killed_at_any_byte_leaves_a_log_that_passes_and_goes_on() {
    for is_new_file in [false, true] {
        for kept in [0, 1, 100, usize::MAX - 1, usize::MAX] {
            let bench = Bench::new();
            let chain = bench.log.chain("box");
            let start = if is_new_file { 0 } else { fs::read(bench.file()).unwrap().len() };
            let head = fs::read(chain.head_path()).unwrap();
            let file = chain.path(if is_new_file { 7 } else { 1 });
            age(&bench.file(), if is_new_file { 2 } else { 0 });
            bench.add();
            let whole = fs::read(&file).unwrap();
            fs::write(&file, &whole[..if kept > 100 { whole.len() - (usize::MAX - kept) } else { start + kept }])
                .unwrap();
            fs::write(chain.head_path(), head).unwrap();
            let is_torn = ![0, usize::MAX].contains(&kept);
            assert_eq!(bench.faults(), Vec::from_iter(is_torn.then_some(Torn)));
            bench.add();
            assert!(bench.log.verify(None).unwrap().ok, "{kept} {:?}", bench.log.verify(None));
            assert_eq!(bench.actions().len(), if kept == 0 { 7 } else { 8 });
            assert_eq!(bench.actions().contains(&"recovered".into()), is_torn);
        }
    }
}

#[test]
fn a_power_cut_excuses_the_loss_of_only_what_was_not_synced() {
    type Change = fn(&mut Vec<String>);
    let cases: [(Change, bool); 3] = [
        (|lines| lines.truncate(7), true),
        (|lines| lines[7] = "\0".repeat(lines[7].len()), true),
        (|lines| lines.truncate(5), false),
    ];
    for (change, is_ok) in cases {
        let bench = Bench::new();
        bench.log.sync("box").unwrap();
        (0..4).for_each(|_| bench.add());
        bench.restart();
        bench.edit(change);
        assert_eq!((bench.log.verify(None).unwrap().ok, bench.faults().is_empty()), (is_ok, false));
        bench.add();
        assert_eq!(bench.log.verify(None).unwrap().ok, is_ok);
    }
}

#[test]
fn retention_drops_old_files_and_old_logs_and_the_rest_still_passes() {
    let bench = Bench::new();
    let settings = Settings::default();
    age(&bench.file(), 100);
    bench.add();
    bench.log.trim("box", &Settings { keep: HumanDuration(Duration::ZERO), ..settings }).unwrap();
    assert_eq!(bench.actions().len(), 7);
    bench.log.trim("box", &settings).unwrap();
    assert_eq!((bench.actions(), bench.faults()), (vec!["sent".into(), "trimmed".into()], vec![]));

    age(&bench.log.chain("box").path(7), 2);
    bench.add();
    bench.log.trim("box", &Settings { max_size: Size(1), ..settings }).unwrap();
    assert_eq!((bench.log.chain("box").files(), bench.faults()), (vec![9], vec![]));

    age(&bench.log.chain("box").head_path(), 100);
    bench.log.expire(&settings, |_| false).unwrap();
    assert_eq!((bench.log.names(), bench.faults()), (vec![ALL.into()], vec![]));
    bench.add();
    assert_eq!(bench.faults(), []);
}

#[test]
fn writers_at_once_make_one_chain() {
    let bench = Bench::new();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..200).for_each(|_| bench.add())))));
    assert_eq!((bench.actions().len(), bench.faults()), (806, vec![]));
}

#[test]
fn a_recorder_knows_when_it_cannot_write_and_later_says_what_that_cost() {
    let bench = Bench::new();
    let event = Event::new(Kind::Request, "sent");
    let recorder = Recorder::new(bench.log.clone(), "box", Settings::default());
    let aside = bench.log.folder.with_extension("x");
    fs::rename(&bench.log.folder, &aside).and_then(|()| fs::write(&bench.log.folder, "")).unwrap();
    assert_eq!((recorder.record(event.clone()), recorder.problem().is_some()), (None, true));
    fs::remove_file(&bench.log.folder).and_then(|()| fs::rename(&aside, &bench.log.folder)).unwrap();
    assert_eq!((recorder.record(event), recorder.problem()), (Some(8), None));
    assert!(fs::read_to_string(bench.file()).unwrap().contains(r#""lost_records":1"#));
}

#[test]
fn queued_records_share_a_write_and_each_learns_its_own_number() {
    let bench = Bench::new();
    let recorder = Recorder::new(bench.log.clone(), "box", Settings::default());
    let [first, second] = [2, 1].map(|count| recorder.queue(vec![Event::new(Kind::Request, "sent"); count]));
    assert_eq!(bench.actions().len(), 6);
    assert_eq!((recorder.commit(&first), bench.actions().len()), (Some(8), 9));
    assert_eq!((recorder.commit(&second), bench.actions().len(), bench.faults()), (Some(9), 9, vec![]));
}

#[test]
fn a_failed_write_fails_for_all_that_shared_it_even_once_the_log_is_back() {
    let bench = Bench::new();
    let recorder = Recorder::new(bench.log.clone(), "box", Settings::default());
    let queue = || recorder.queue(vec![Event::new(Kind::Request, "sent")]);
    let [first, second] = [queue(), queue()];
    let aside = bench.log.folder.with_extension("x");
    fs::rename(&bench.log.folder, &aside).and_then(|()| fs::write(&bench.log.folder, "")).unwrap();
    assert_eq!(recorder.commit(&first), None);
    fs::remove_file(&bench.log.folder).and_then(|()| fs::rename(&aside, &bench.log.folder)).unwrap();
    assert_eq!((recorder.commit(&queue()), recorder.commit(&second)), (Some(8), None));
}

#[test]
fn keys_and_query_values_are_left_out_and_long_text_is_cut() {
    let token = format!("ghp_{}", "a".repeat(36));
    let command =
        [format!("curl -u me:{token} 'https://a.test/p?a=one&b=two' https://me:word@a.test/"), "é".repeat(5000)];
    let json = serde_json::to_value(Event::new(Kind::Command, "started").with("command", command)).unwrap();
    assert_eq!(json["command"][0], "curl -u me:[redacted] 'https://a.test/p?a=...&b=...' https://[redacted]@a.test/");
    assert_eq!(json["command"][1].as_str().unwrap().len(), 2051);
}

proptest! {
    #![proptest_config(sbx_testing::seeded(100))]
    #[test]
    fn any_text_stays_one_harmless_line(text in "(\\PC|[\\x00-\\x1f\\x7f-\\x9f\u{202e}\u{2028}]|,\"mac\":\"){0,40}") {
        let bench = Bench::new();
        bench.log.append("box", &[Event::new(Kind::File, "written").with("path", &text)]).unwrap();
        let stored = fs::read_to_string(bench.file()).unwrap();
        prop_assert!(sbx_base::text::printable(&stored) == stored && stored.lines().count() == 7 && !stored.contains('\u{2028}'), "{}", stored);
        prop_assert_eq!(bench.faults(), []);
    }

    #[test]
    fn no_changed_byte_goes_unnoticed(at: prop::sample::Index, byte: u8) {
        let bench = Bench::new();
        let mut bytes = fs::read(bench.file()).unwrap();
        let at = at.index(bytes.len());
        let is_same = std::mem::replace(&mut bytes[at], byte) == byte;
        fs::write(bench.file(), bytes).unwrap();
        prop_assert_eq!(bench.log.verify(None).unwrap().ok, is_same);
    }
}
