// amqp091-go at work: prints one line for each thing it saw.
package main

import (
	"fmt"
	"os"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// publish reports whether the broker confirmed the message.
func publish(channel *amqp.Channel, exchange, key string, message amqp.Publishing) bool {
	return must(channel.PublishWithDeferredConfirm(exchange, key, true, false, message)).Wait()
}

func workQueue(channel *amqp.Channel) {
	must(channel.QueueDeclare("go.work", true, false, false, false, amqp.Table{"x-queue-type": "quorum"}))
	var confirms []*amqp.DeferredConfirmation
	for n := 0; n < 1000; n++ {
		message := amqp.Publishing{DeliveryMode: amqp.Persistent, Body: []byte(strconv.Itoa(n))}
		confirms = append(confirms, must(channel.PublishWithDeferredConfirm("", "go.work", false, false, message)))
	}
	check(channel.Qos(50, 0, false))
	deliveries := must(channel.Consume("go.work", "", false, false, false, false, nil))
	inOrder := 0
	for n, confirm := range confirms {
		delivery := <-deliveries
		if confirm.Wait() && string(delivery.Body) == strconv.Itoa(n) {
			inOrder++
		}
		if n%25 == 24 {
			check(delivery.Ack(true))
		}
	}
	fmt.Println("in order:", inOrder)
}

func returned(channel *amqp.Channel) {
	returns := channel.NotifyReturn(make(chan amqp.Return, 1))
	publish(channel, "amq.direct", "nowhere", amqp.Publishing{Body: []byte("lost")})
	message := <-returns
	fmt.Println("returned:", message.ReplyCode, string(message.Body))
}

func full(channel *amqp.Channel) {
	limit := amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"}
	must(channel.QueueDeclare("go.small", true, false, false, false, limit))
	fmt.Println("confirmed:", publish(channel, "", "go.small", amqp.Publishing{}), publish(channel, "", "go.small", amqp.Publishing{}))
}

func requeued(channel *amqp.Channel) {
	queue := must(channel.QueueDeclare("", false, false, true, false, nil)).Name
	check(channel.QueueBind(queue, "go.*.#", "amq.topic", false, nil))
	publish(channel, "amq.topic", "go.eu.paid", amqp.Publishing{Headers: amqp.Table{"short": int16(-7)}})
	deliveries := must(channel.Consume(queue, "", false, false, false, false, nil))
	check((<-deliveries).Nack(false, true))
	again := <-deliveries
	fmt.Printf("requeued: %v %s %T\n", again.Redelivered, again.RoutingKey, again.Headers["short"])
}

func refused(channel *amqp.Channel) {
	_, err := channel.QueueDeclarePassive("go.missing", false, false, false, false, nil)
	fmt.Println("refused:", err.(*amqp.Error).Code)
}

func main() {
	connection := must(amqp.Dial(os.Args[1]))
	for _, scenario := range []func(*amqp.Channel){workQueue, returned, full, requeued, refused} {
		channel := must(connection.Channel())
		check(channel.Confirm(false))
		scenario(channel)
	}
	check(connection.Close())
}
