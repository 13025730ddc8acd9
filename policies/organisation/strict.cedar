// An allowlist: permits only what it lists. Install it as /etc/sbx/policy.cedar, with your own names.

@id("sandboxes")
permit (principal, action == Action::"start", resource);

@id("always-clone")
@reason("Pass --clone")
forbid (principal, action == Action::"start", resource)
unless { resource.clone };

@id("hardware-isolation")
forbid (principal, action == Action::"start", resource)
when { resource.backend == "tcg" };

@id("limits")
@reason("At most 8 CPUs, --memory 16g and --timeout 12h")
forbid (principal, action == Action::"start", resource)
when { resource.cpus > 8 || resource.memoryMiB > 16384 || resource.timeoutSeconds > 43200 };

@id("model-and-company-hosts")
permit (principal, action == Action::"connect", resource)
when { resource.port == 443 && (resource.name == "api.anthropic.com" || resource.name like "*.corp.example.com") };

@id("any-address-of-those")
permit (principal, action == Action::"dial", resource)
unless { resource.ip.isLoopback() };

@id("work-folders")
permit (principal, action == Action::"mount", resource)
when { resource.path like "/home/*/work/*" };

@id("built-in-and-company-kits")
permit (principal, action == Action::"useKit", resource)
when { resource.builtIn || resource.source like "registry.corp.example.com/*" };

@id("company-mcp-servers")
permit (principal, action == Action::"useMcpServer", resource)
when { resource.place == "remote" && resource.target like "https://mcp.corp.example.com/*" };

@id("their-tools-and-any-package")
permit (principal, action in [Action::"callTool", Action::"installPackage"], resource);
