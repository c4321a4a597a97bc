// Drives a broker's HTTP API with rabbit-hole, and prints what it saw. The virtual host has a consumer on "busy".
package main

import (
	"fmt"
	"net/http"
	"net/url"
	"os"

	rh "github.com/michaelklishin/rabbit-hole/v3"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func did(what string) func(*http.Response, error) {
	return func(response *http.Response, err error) { fmt.Println(what, must(response, err).StatusCode) }
}

func main() {
	c, v := must(rh.NewClient(os.Args[1], "guest", "guest")), os.Args[2]
	watch(c, v)
	provision(c, v+"-2")
}

func watch(c *rh.Client, v string) {
	overview := must(c.Overview())
	fmt.Println("version", overview.RabbitMQVersion[:3], "amqp", must(c.ProtocolPorts())["amqp"] > 0)
	node := must(c.GetNode(must(c.ListNodes())[0].Name))
	fmt.Println("node", node.IsRunning, node.MemUsed > 0, node.FdUsed > 0, node.DiskFreeAlarm, must(c.Whoami()).Name)
	fmt.Println("cluster", must(c.GetClusterName()).Name != "", len(must(c.ListFeatureFlags())) > 0)
	must(c.ListDeprecatedFeatures())
	must(c.ListGlobalParameters())
	fmt.Println("checks", must(c.HealthCheckAlarms()).Status, must(c.HealthCheckLocalAlarms()).Status,
		must(c.HealthCheckCertificateExpiration(1, rh.MONTHS)).Status, must(c.HealthCheckVirtualHosts()).Status,
		must(c.HealthCheckNodeIsQuorumCritical()).Status, must(c.HealthCheckProtocolListener(rh.AMQP091)).Status,
		must(c.HealthCheckPortListener(1)).Missing)

	queue := must(c.GetQueueWithParameters(v, "busy", url.Values{"lengths_age": {"60"}, "lengths_incr": {"5"}}))
	fmt.Println("queue", queue.MessagesReady, queue.MessagesUnacknowledged, queue.MessageStats.Publish, queue.Consumers)
	connection := must(c.GetConnection(must(c.ListVhostConnections(v))[0].Name))
	fmt.Println("connection", connection.Protocol, connection.Channels, connection.FrameMax, connection.RecvOct > 0)
	channel := must(c.GetChannel(must(c.ListVhostChannels(v))[0].Name))
	fmt.Println("channel", channel.PrefetchCount, channel.UnacknowledgedMessageCount, channel.ConsumerCount)
	consumer := must(c.ListConsumersIn(v))[0]
	fmt.Println("consumer", consumer.Queue.Name, consumer.PrefetchCount, consumer.AcknowledgementMode)
	must(c.ListConnectionsOfUser("guest"))
}

func provision(c *rh.Client, v string) {
	did("vhost")(c.PutVhost(v, rh.VhostSettings{Description: "Shop", Tags: rh.VhostTags{"a", "b"}, DefaultQueueType: "quorum"}))
	host := must(c.GetVhost(v))
	fmt.Println(host.Description, host.Tags, host.DefaultQueueType)
	did("user")(c.PutUser(v, rh.UserSettings{Password: "a secret", Tags: rh.UserTags{"monitoring"}}))
	did("hash")(c.PutUser(v, rh.UserSettings{Tags: rh.UserTags{"monitoring"}, HashingAlgorithm: rh.HashingAlgorithmSHA256,
		PasswordHash: rh.Base64EncodedSaltedPasswordHashSHA256("another")}))
	fmt.Println("login", must(must(rh.NewClient(os.Args[1], v, "another")).Whoami()).Tags, must(c.GetUser(v)).Tags)
	did("permit")(c.UpdatePermissionsIn(v, v, rh.Permissions{Configure: "^a", Write: ".*", Read: ".*"}))
	fmt.Println(must(c.GetPermissionsIn(v, v)).Configure, len(must(c.ListTopicPermissionsOf(v))))
	did("user limits")(c.PutUserLimits(v, rh.UserLimitsValues{"max-channels": 5}))
	did("vhost limits")(c.PutVhostLimits(v, rh.VhostLimitsValues{"max-queues": 9}))
	fmt.Println(must(c.GetUserLimits(v))[0].Value, must(c.GetVhostLimits(v))[0].Value)
	did("policy")(c.PutPolicy(v, "p", rh.Policy{Pattern: "^q", ApplyTo: "queues", Definition: rh.PolicyDefinition{"max-length": 7}}))
	fmt.Println(must(c.GetPolicy(v, "p")).Definition, len(must(c.ListRuntimeParametersIn("vhost-limits", v))))

	did("exchange")(c.DeclareExchange(v, "x", rh.ExchangeSettings{Type: "topic", Durable: true}))
	did("untyped queue")(c.DeclareQueue(v, "q", rh.QueueSettings{Durable: true}))
	did("classic queue")(c.DeclareQueue(v, "c", rh.QueueSettings{Type: "classic", Durable: true}))
	for _, queue := range must(c.PagedListQueuesWithParametersIn(v, url.Values{"page": {"1"}})).Items {
		fmt.Println(queue.Name, queue.Type)
	}
	binding := rh.BindingInfo{Source: "x", Destination: "q", DestinationType: "queue", RoutingKey: "a.#"}
	did("bind")(c.DeclareBinding(v, binding))
	fmt.Println("routed", must(c.PublishToExchange(v, "x", rh.PublishOptions{RoutingKey: "a.b", Payload: "x",
		PayloadEncoding: "string", Properties: map[string]any{"priority": 1}})).Routed, must(c.GetExchange(v, "x")).Type)
	exported := must(c.ListVhostDefinitions(v))
	fmt.Println("exported", len(*exported.Queues), len(*exported.Exchanges), len(*exported.Bindings))
	must(c.UploadVhostDefinitions(exported, v))
	must(c.ListDefinitions())

	did("unbind")(c.DeleteBinding(v, must(c.ListQueueBindingsBetween(v, "x", "q"))[0]))
	did("purge")(c.PurgeQueue(v, "q"))
	did("delete queue")(c.DeleteQueue(v, "c", rh.QueueDeleteOptions{IfEmpty: true}))
	did("delete exchange")(c.DeleteExchange(v, "x"))
	did("delete policy")(c.DeletePolicy(v, "p"))
	did("delete users")(c.BulkDeleteUsers([]string{v}))
	did("protect")(c.EnableVhostDeletionProtection(v))
	_, refusal := c.DeleteVhost(v)
	fmt.Println("kept", refusal.(rh.ErrorResponse).StatusCode)
	did("unprotect")(c.DisableVhostDeletionProtection(v))
	did("delete vhost")(c.DeleteVhost(v))
}
