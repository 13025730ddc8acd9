use super::*;
use sbx_protocol::WindowSize;
use sbx_terminal::Screen;

fn question(host: &str, needed: Scope) -> Question {
    Question {
        id: host.into(),
        wanted: host.into(),
        request: Some("GET /guide".into()),
        is_waiting: true,
        scopes: vec![Scope::Reading, Scope::Everything],
        needed,
        group: None,
        has_project: true,
    }
}

fn menu_with(questions: Vec<Question>) -> (Menu, Instant) {
    let mut menu = Menu::new("box".into(), EscapeKey::default(), true, Vec::new());
    let opened = Instant::now();
    menu.set_questions(questions, opened);
    (menu, opened + READING_TIME)
}

fn answer(id: &str, choice: Choice, scope: Scope) -> Option<Action> {
    Some(Action::Answer { id: id.into(), choice, scope })
}

#[test]
fn a_yes_is_for_reading_unless_the_user_widens_it() {
    let (mut menu, later) = menu_with(vec![question("a", Scope::Reading)]);
    let mut press = |letter| menu.press(Key::Char(letter), true, later);
    assert_eq!(press('p'), answer("a", Choice::Project, Scope::Reading));
    assert_eq!([press('g'), press('a')], [None, answer("a", Choice::Always, Scope::Reading)]);
    assert_eq!([press('w'), press('s')], [None, answer("a", Choice::Sandbox, Scope::Everything)]);
}

#[test]
fn a_write_is_allowed_for_good_only_after_the_user_says_so() {
    let (mut menu, later) = menu_with(vec![question("a", Scope::Everything)]);
    assert_eq!(menu.press(Key::Char('s'), true, later), None);
    assert!(menu.message.contains("press w"));
    assert_eq!(menu.press(Key::Char('o'), true, later), answer("a", Choice::Once, Scope::Request));
}

#[test]
fn a_guest_cannot_slip_another_question_under_the_key() {
    let (mut menu, later) = menu_with(vec![question("read", Scope::Reading)]);
    menu.set_questions(["slipped", "read"].map(|host| question(host, Scope::Reading)).into(), later);
    assert_eq!(menu.press(Key::Char('s'), true, later), answer("read", Choice::Sandbox, Scope::Reading));
    menu.press(Key::Char('w'), true, later);
    menu.set_questions(vec![question("slipped", Scope::Reading)], later);
    assert_eq!(menu.press(Key::Char('s'), true, later), None);
    let allowed = menu.press(Key::Char('s'), true, later + READING_TIME);
    assert_eq!(allowed, answer("slipped", Choice::Sandbox, Scope::Reading));
}

#[test]
fn what_cannot_be_read_can_only_be_denied() {
    let (mut menu, later) = menu_with(vec![question("a", Scope::Reading)]);
    assert!("ospa".chars().all(|letter| menu.press(Key::Char(letter), false, later).is_none()));
    assert_eq!(menu.press(Key::Char('n'), false, later), answer("a", Choice::Deny, Scope::Reading));
}

#[test]
fn it_fits_any_screen_and_a_guests_text_draws_nothing() {
    let hostile = "\x1b[2J\x1b]0;x\x07\r\n\u{202e}";
    let host = format!("github.com.{}.evil.test:443", "a".repeat(90));
    let (mut menu, _) =
        menu_with(vec![Question { request: Some(hostile.repeat(9)), ..question(&host, Scope::Reading) }]);
    menu.held = vec![hostile.into()];
    menu.message = hostile.into();
    for (rows, columns) in [(1, 1), (3, 20), (24, 80), (60, 200)] {
        let size = WindowSize { rows, columns };
        let drawing = draw::menu(&menu, &[hostile.into()], size);
        assert!(!["\x1b[2J", "\x1b]", "\n", "\u{202e}"].iter().any(|it| drawing.output.contains(it)));
        let mut terminal = Screen::new(size, 0, false);
        terminal.feed(drawing.output.as_bytes());
        let text = terminal.lines().concat().replace(' ', "");
        assert_eq!([drawing.is_legible, text.contains(&host) && text.contains("Escback")], [rows >= 24; 2], "{text}");
    }
}
