<?xml version="1.0" ?>
<resource-agent name="fence_srpd" shortdesc="Fence agent for SCSI persistent reservations on srpd's devices">
<longdesc>fence_srpd cuts a node off from shared LUNs by removing its reservation key. Each node needs a key of its own, given by pcmk_host_map. The reservation is "write exclusive, registrants only". The action "off" succeeds only when none of the node's writes can land any more.</longdesc>
<vendor-url></vendor-url>
<parameters>
	<parameter name="action" unique="0" required="1">
		<getopt mixed="-o, --action=[action]" />
		<content type="string" default="off" />
		<shortdesc lang="en">Fencing action</shortdesc>
	</parameter>
	<parameter name="devices" unique="0" required="1">
		<getopt mixed="-d, --devices=[devices]" />
		<content type="string" />
		<shortdesc lang="en">The shared devices, separated by commas, by names that are the same on every node</shortdesc>
	</parameter>
	<parameter name="plug" unique="0" required="0" obsoletes="port">
		<getopt mixed="-n, --plug=[key]" />
		<content type="string" />
		<shortdesc lang="en">The key of the node to act on, in hexadecimal</shortdesc>
	</parameter>
	<parameter name="port" unique="0" required="0" deprecated="1">
		<getopt mixed="-n, --plug=[key]" />
		<content type="string" />
		<shortdesc lang="en">The key of the node to act on, in hexadecimal</shortdesc>
	</parameter>
</parameters>
<actions>
	<action name="on" on_target="1" automatic="1" />
	<action name="off" />
	<action name="status" />
	<action name="monitor" />
	<action name="metadata" />
	<action name="validate-all" />
</actions>
</resource-agent>
