// A denylist: permits everything except a few things. Install it as /etc/sbx/policy.cedar.

permit (principal, action, resource);

@id("never-no-guard")
@reason("Changes to hooks and editor settings must be reviewed")
forbid (principal, action == Action::"start", resource)
unless { resource.guard };

@id("no-paste-sites")
forbid (principal, action == Action::"connect", resource)
when { resource.name like "*paste.example.com" };

@id("not-production")
@reason("Agents stay out of the production network")
forbid (principal, action == Action::"dial", resource)
when { resource.ip.isInRange(ip("10.20.0.0/16")) };

@id("loopback-ports-only")
forbid (principal, action == Action::"publish", resource)
unless { resource.ip.isLoopback() };

@id("no-destructive-tools")
forbid (principal, action == Action::"callTool", resource)
when { resource.name like "delete_*" || resource.name like "drop_*" };

@id("hijacked-release")
forbid (principal, action == Action::"installPackage", resource)
when { resource.ecosystem == "npm" && resource.name == "event-stream" && resource.version == "3.3.6" };
