//! Turns the kits that a user names into a sandbox's stack, and has them approve each that is not built in.

use crate::context::Context;
use crate::model::kit_options::KitOptions;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_kit::KitStack;
use sbx_kit::{Assignment, Fetched, Kit, KitRef, Permissions, Reference};
use sbx_secrets::Service;

const MAX_DEPTH: usize = 8;
const MAX_KITS: usize = 64;

/// The kit has no arguments yet, and nobody has approved it.
pub fn look_up_kit(ctx: &Context<'_>, reference: &Reference, fresh: bool) -> Result<(KitRef, Option<Fetched>)> {
    if let Reference::BuiltIn(name) = reference {
        let kit_ref = KitRef::built_in(name);
        return kit_ref.arguments().map(|_| (kit_ref, None));
    }
    let fetched = ctx.pins().find(ctx.env, reference, fresh, ctx.progress)?;
    Ok((KitRef::of(fetched.origin.clone())?, Some(fetched)))
}

fn has_key(ctx: &Context<'_>, service: &str) -> bool {
    let is_exported = |service: &Service| service.key_variables().any(|name| ctx.env.non_empty(name).is_some());
    Service::find(service).is_ok_and(is_exported)
        || sbx_secrets::Store::open(&ctx.home.state).is_ok_and(|store| store.secrets.contains_key(service))
}

/// Sets those of the kit's arguments that have a value.
pub fn fill_in_arguments(ctx: &Context<'_>, kit_ref: &mut KitRef, given: &[Assignment]) -> Result<()> {
    for (name, argument) in kit_ref.arguments()? {
        let by_key = || argument.choices.iter().find(|service| argument.by_key && has_key(ctx, service));
        let value = Assignment::value_for(given, &kit_ref.name, &name).or_else(by_key);
        if let Some(value) = value {
            argument.check(&name, value)?;
        }
        kit_ref.args.extend(value.or(argument.default.as_ref()).map(|value| (name, value.clone())));
    }
    Ok(())
}

pub fn get_approval(ctx: &Context<'_>, kit_ref: &KitRef, fetched: &Fetched, yes: bool) -> Result<()> {
    let permissions = Permissions::of(kit_ref)?;
    let (earlier, is_agreed) = ctx.pins().approval(fetched, &permissions)?;
    if is_agreed {
        return Ok(());
    }
    let name = &permissions.name;
    let source = &permissions.source;
    let lines = permissions.lines();
    let news = if earlier.is_some_and(|pin| pin != fetched.origin.pin) { "has changed" } else { "is not built in" };
    let list: String = lines.iter().map(|line| format!("\n  - {line}")).collect();
    let rest = if lines.is_empty() { "asks for no host or secret" } else { "asks to:" };
    ctx.progress
        .notice(&format!("the kit {name}, from {source}, {news}. It runs as root in the guest, and {rest}{list}"));
    let is_approved = if yes { Some(true) } else { ctx.progress.confirm("Use it?") };
    match is_approved {
        Some(true) => ctx.pins().agree(fetched, &permissions),
        Some(false) => {
            Err(hinted(format!("{name} was not used"), format!("`sbx kit inspect {source}` shows all that it does")))
        }
        None => Err(hinted(format!("the kit {name} needs your approval"), "add --yes, or run this on a terminal")),
    }
}

/// Adds a kit, after those that it needs. `above` are the kits that need it.
fn push_kit(
    ctx: &Context<'_>,
    stack: &mut Vec<(KitRef, Kit)>,
    above: &[Reference],
    reference: &Reference,
    options: &KitOptions,
) -> Result<()> {
    if stack.iter().any(|(kit_ref, _)| kit_ref.reference() == *reference) {
        return Ok(());
    }
    if above.contains(reference) || above.len() >= MAX_DEPTH || stack.len() >= MAX_KITS {
        let problem =
            format!("{reference} needs itself, or the kits are more than {MAX_DEPTH} deep or {MAX_KITS} in all");
        return Err(hinted(problem, "fewer kits in `needs`"));
    }
    let (mut kit_ref, fetched) = look_up_kit(ctx, reference, false)?;
    fill_in_arguments(ctx, &mut kit_ref, &options.args)?;
    if let Some((name, argument)) = kit_ref.arguments()?.into_iter().find(|(name, _)| !kit_ref.args.contains_key(name))
    {
        let problem = format!("the kit {} needs its argument {name}. {}", kit_ref.name, argument.description);
        return Err(hinted(problem.trim_end_matches([' ', '.']), format!("--kit-arg {name}=VALUE")));
    }
    let kit = kit_ref.kit()?;
    for warning in &kit.docker.warnings {
        ctx.progress.notice(&format!("the kit {}: {warning}", kit.name));
    }
    if let Some(fetched) = &fetched {
        get_approval(ctx, &kit_ref, fetched, options.yes)?;
    }
    let options = KitOptions { args: [&kit.docker.passes[..], &options.args].concat(), ..options.clone() };
    for need in &kit.needs {
        push_kit(ctx, stack, &[above, std::slice::from_ref(reference)].concat(), &reference.of_need(need)?, &options)?;
    }
    stack.push((kit_ref, kit));
    Ok(())
}

/// `configured` are the arguments from settings, which may be for kits that this stack lacks.
pub fn resolve_stack(ctx: &Context<'_>, options: &KitOptions, configured: &[Assignment]) -> Result<KitStack> {
    let all = KitOptions { args: [configured, &options.args].concat(), ..options.clone() };
    let mut stack = Vec::new();
    for reference in options.agent.iter().chain(&options.mixins) {
        push_kit(ctx, &mut stack, &[], reference, &all)?;
        let Some((last, kit)) = stack.last().filter(|(last, _)| last.reference() == *reference) else { continue };
        match (kit.is_agent(), options.agent.as_ref() == Some(reference)) {
            (false, true) => {
                return Err(hinted(
                    format!("{} is a mixin, not an agent", last.name),
                    format!("sbx run claude --kit {reference}"),
                ));
            }
            (true, false) => {
                return Err(hinted(format!("{} is an agent, not a mixin", last.name), format!("sbx run {reference}")));
            }
            _ => {}
        }
    }
    let stack = KitStack::from(stack);
    check_arguments(stack.refs(), &options.args)?;
    stack.check()?;
    Ok(stack)
}

/// Refuses an argument that no kit takes.
pub fn check_arguments(stack: &[KitRef], given: &[Assignment]) -> Result<()> {
    let mut known = Vec::new();
    for kit_ref in stack.iter().filter(|_| !given.is_empty()) {
        known.extend(kit_ref.arguments()?.into_keys().map(|name| (&kit_ref.name, name)));
    }
    let Some(stray) = given.iter().find(|it| !known.iter().any(|(kit, name)| it.is_for(kit, name))) else {
        return Ok(());
    };
    let hint = match sbx_base::text::near_miss(&stray.name, known.iter().map(|(_, name)| name.as_str())) {
        Some(meant) if meant != stray.name => format!("--kit-arg {meant}={}", stray.value),
        _ => "`sbx kit inspect KIT` lists a kit's arguments".into(),
    };
    Err(hinted(format!("no kit here takes the argument {stray}"), hint))
}
