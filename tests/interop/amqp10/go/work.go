// Puts Azure's go-amqp to work, and prints what it saw.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/Azure/go-amqp"
)

var ctx = context.Background()
var session *amqp.Session

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func send(address string, bodies ...string) {
	sender := must(session.NewSender(ctx, address, nil))
	for _, body := range bodies {
		message := amqp.NewMessage([]byte(body))
		message.Header = &amqp.MessageHeader{Durable: true}
		check(sender.Send(ctx, message, nil))
	}
	check(sender.Close(ctx))
}

func receiver(address string, credit int32) *amqp.Receiver {
	return must(session.NewReceiver(ctx, address, &amqp.ReceiverOptions{Credit: credit}))
}

func next(from *amqp.Receiver) *amqp.Message {
	return must(from.Receive(ctx, nil))
}

func inOrder() {
	sender, from := must(session.NewSender(ctx, "go.stream", nil)), receiver("go.stream", 100)
	var receipts []amqp.SendReceipt
	for number := 0; number < 5000; number++ {
		receipts = append(receipts, must(sender.SendWithReceipt(ctx, &amqp.Message{Value: int64(number)}, nil)))
	}
	count := int64(0)
	for _, receipt := range receipts {
		_, accepted := must(receipt.Wait(ctx)).(*amqp.StateAccepted)
		message := next(from)
		check(from.AcceptMessage(ctx, message))
		if accepted && message.Value == count {
			count++
		}
	}
	fmt.Println("in order:", count)
}

func outcomes() {
	send("go.outcomes", "a", "b", "c")
	options := &amqp.ReceiverOptions{Credit: -1, SettlementMode: amqp.ReceiverSettleModeSecond.Ptr()}
	from := must(session.NewReceiver(ctx, "go.outcomes", options))
	show := func() *amqp.Message {
		check(from.IssueCredit(1))
		message := next(from)
		fmt.Printf(" %s%d", message.GetData(), message.Header.DeliveryCount)
		return message
	}
	fmt.Print("outcomes:")
	check(from.ReleaseMessage(ctx, show()))
	check(from.ModifyMessage(ctx, show(), &amqp.ModifyMessageOptions{DeliveryFailed: true}))
	check(from.ModifyMessage(ctx, show(), &amqp.ModifyMessageOptions{UndeliverableHere: true}))
	check(from.RejectMessage(ctx, show(), nil))
	check(from.AcceptMessage(ctx, show()))
	check(from.Close(ctx))
	send("go.outcomes", "d")
	other := receiver("go.outcomes", 10)
	fmt.Printf(", then %s %s\n", next(other).GetData(), next(other).GetData())
}

func drain() {
	send("go.drain", "1", "2", "3", "4", "5")
	from := receiver("go.drain", -1)
	check(from.IssueCredit(2))
	fmt.Printf("drain: %s %s, then", next(from).GetData(), next(from).GetData())
	check(from.IssueCredit(10))
	fmt.Printf(" %s", next(from).GetData())
	check(from.DrainCredit(ctx, nil))
	for message := from.Prefetched(); message != nil; message = from.Prefetched() {
		fmt.Printf(" %s", message.GetData())
	}
	send("go.drain", "6")
	check(from.IssueCredit(1))
	fmt.Printf(", then %s\n", next(from).GetData())
}

func addresses() {
	subscriber := receiver("/exchanges/amq.topic/go.*", 10)
	for _, address := range []string{"/exchange/amq.topic/go.a", "/exchanges/amq.topic/go.b", "/topic/go.c"} {
		send(address, address)
		fmt.Printf("%s ", next(subscriber).GetData())
	}
	for _, address := range []string{"go.q", "/queue/go.q", "/queues/go.q", "/amq/queue/go.q"} {
		send(address, address)
		from := receiver(address, 1)
		message := next(from)
		check(from.AcceptMessage(ctx, message))
		check(from.Close(ctx))
		fmt.Printf("%s ", message.GetData())
	}
	fmt.Println("arrived")
}

func main() {
	options := &amqp.ConnOptions{MaxFrameSize: 4096, IdleTimeout: 2 * time.Second, HostName: "vhost:/"}
	connection := must(amqp.Dial(ctx, os.Args[1], options))
	session = must(connection.NewSession(ctx, nil))
	inOrder()
	outcomes()
	drain()
	addresses()

	large := bytes.Repeat([]byte("0123456789"), 100_000)
	dynamic := must(session.NewReceiver(ctx, "", &amqp.ReceiverOptions{DynamicAddress: true}))
	time.Sleep(3 * time.Second)
	send(dynamic.Address(), string(large))
	fmt.Println("large, to a dynamic node, after idling:", bytes.Equal(next(dynamic).GetData(), large))

	var refusal *amqp.Error
	_, err := session.NewSender(ctx, "/queues/go.missing", nil)
	fmt.Println("refused:", errors.As(err, &refusal) && refusal.Condition == amqp.ErrCondNotFound)
	check(connection.Close())
}
